"""How a site trains a model, scores it and predicts with it.

`trainer.Trainer` is all that the rest of secagg knows of a model. `torch_trainer.TorchTrainer`
implements it for every PyTorch model, and a `task.Task` tells it which.

A new kind of model goes in this folder. Subclass `Trainer`, and add it to `catalogue.trainers`
under the class that its users will extend and name in `task.name`. The model must be arrays of
fixed shapes, since the protocol gives back only their weighted mean.
"""
