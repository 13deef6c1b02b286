"""How a site trains a model, scores it and predicts with it.

`trainer.Trainer` is all that the rest of secagg knows of a model. `torch_trainer.TorchTrainer`
implements it for every PyTorch model, and a `task.Task` tells it which.

A new kind of model, such as boosted trees, goes in this folder and nowhere else. Subclass
`Trainer`, and add it to `catalogue.trainers` under the class that its users will extend and name
in `task.name`. The protocol, the filter, the attacks and the engines need no change.
"""
