"""A Hugging Face model with PEFT's adapters, such as LoRA, as the folder that PEFT loads."""

import sys
from pathlib import Path
from typing import Any

import torch

from secagg.errors import ConfigError

BASE = "base"


def has_adapters(module: Any) -> bool:
    peft = sys.modules.get("peft")  # which the task has imported, if it uses it
    return bool(
        peft
        and isinstance(module, peft.PeftModel)
        and hasattr(module.get_base_model(), "save_pretrained")
    )


def write_adapters(module: Any, folder: Path, final: Path) -> str:
    """Write the adapters to `folder`, which will move to `final`, and return their base model.

    The base goes with them unless the one that they name is the very one that was trained on.
    """
    state = {name: each.detach() for name, each in module.state_dict().items()}
    base, config = module.get_base_model(), module.active_peft_config
    module.save_pretrained(folder, save_embedding_layers=False)  # "auto" asks the hub
    if (named := config.base_model_name_or_path) and _loads_as(state, base, named, folder):
        return str(named)
    module.unload().save_pretrained(folder / BASE)
    config.base_model_name_or_path, config.inference_mode = str((final / BASE).absolute()), True
    config.save_pretrained(folder)
    if not _loads_as(state, base, str(folder / BASE), folder):
        raise ConfigError("PEFT does not load these adapters as they were: use --format onnx")
    return str(final / BASE)


def _loads_as(state: dict[str, torch.Tensor], like: Any, base: str, folder: Path) -> bool:
    from peft import PeftModel

    try:
        bare = type(like).from_pretrained(base, dtype=like.dtype)
        loaded = PeftModel.from_pretrained(bare, folder, torch_device="cpu").state_dict()
    except (OSError, RuntimeError, ValueError):  # it is not there, or has other shapes
        return False
    # Beside a layer that is trained whole, PEFT keeps the original, which may be random.
    used = [name for name in state if ".original_module." not in name]
    return all(name in loaded and torch.equal(state[name], loaded[name]) for name in used)
