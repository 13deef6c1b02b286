"""The networks of the yardstick of real models, and the frozen layers' outputs, kept on disk."""

import torch
from torch import nn
from torch.nn import functional

RESNET = "timm/resnet18.a1_in1k"
GPT = "distilbert/distilgpt2"
RANK = 4


class SmallCnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(1, 16, 4, 2, 1, bias=False), nn.BatchNorm2d(16)
        self.conv2, self.bn2 = nn.Conv2d(16, 32, 3, 2, 1, bias=False), nn.BatchNorm2d(32)
        self.conv3, self.bn3 = nn.Conv2d(32, 32, 3, 2, 1, bias=False), nn.BatchNorm2d(32)
        self.fc = nn.Linear(32 * 4 * 4, 10)

    def forward(self, images):
        hidden = self.bn1(self.conv1(images)).relu()
        hidden = self.bn2(self.conv2(hidden)).relu()
        return self.fc(self.bn3(self.conv3(hidden)).relu().flatten(1))


class Dense(nn.Module):
    def __init__(self, columns, width):
        super().__init__()
        self.hidden, self.fc = nn.Linear(columns, width), nn.Linear(width, 2)

    def forward(self, rows):
        return self.fc(self.hidden(rows).relu())


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(512, 10)

    def forward(self, features):
        return self.fc(features)


class Conv3(nn.Conv2d):
    def __init__(self, before, after, stride):
        super().__init__(before, after, 3, stride, 1, bias=False)

    def forward(self, inputs):
        if inputs.shape[-1] > 1:
            return super().forward(inputs)
        # On one pixel only the kernel's centre counts, and this nearly halves a step's time.
        return functional.linear(inputs.flatten(1), self.weight[:, :, 1, 1])[..., None, None]


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.conv1 = Conv3(before, after, stride)
        self.bn1 = nn.BatchNorm2d(after)
        self.conv2 = Conv3(after, after, 1)
        self.bn2 = nn.BatchNorm2d(after)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend(
                [nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)]
            )

    def forward(self, inputs):
        hidden = self.bn1(self.conv1(inputs)).relu()
        return (self.bn2(self.conv2(hidden)) + self.downsample(inputs)).relu()


class ResNet18(nn.Module):
    """The pretrained ResNet-18 under timm's names, with a new head. It takes grey images."""

    def __init__(self, side):
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        super().__init__()
        self._side = side
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(64, width // 2), width), Block(width, width))
            for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)
        self.load_state_dict(load_file(hf_hub_download(RESNET, "model.safetensors")))
        self.fc = nn.Linear(512, 10)

    def features(self, images):
        images = functional.interpolate(images, self._side, mode="bilinear")
        hidden = self.bn1(self.conv1(((images - 0.45) / 0.225).expand(-1, 3, -1, -1))).relu()
        hidden = self.layer2(self.layer1(functional.max_pool2d(hidden, 3, 2, 1)))
        return self.layer4(self.layer3(hidden)).mean((2, 3))

    def forward(self, images):
        return self.fc(self.features(images))


class Lora(nn.Module):
    """A frozen layer plus a trained product of two thin matrices (Hu et al., 2021)."""

    def __init__(self, layer):
        super().__init__()
        inputs, outputs = layer.weight.shape
        self.layer = layer
        self.lora_A = nn.Parameter(torch.randn(inputs, RANK) / inputs**0.5)
        self.lora_B = nn.Parameter(torch.zeros(RANK, outputs))

    def forward(self, inputs):
        return self.layer(inputs) + 2 * inputs @ self.lora_A @ self.lora_B


class GptTop(nn.Module):
    """distilgpt2's last block with LoRA, its last norm, and the output embeddings of `tokens`."""

    def __init__(self, tokens):
        super().__init__()
        gpt = load_gpt().requires_grad_(False)
        self.block, self.ln_f = gpt.h[-1], gpt.ln_f.requires_grad_(True)
        self.embedding = nn.Parameter(gpt.wte.weight[tokens].clone())
        attention, mlp = self.block.attn, self.block.mlp
        attention.c_attn, attention.c_proj = Lora(attention.c_attn), Lora(attention.c_proj)
        mlp.c_fc, mlp.c_proj = Lora(mlp.c_fc), Lora(mlp.c_proj)
        mlp.act = nn.GELU("tanh")  # the same function, in one kernel

    def forward(self, hidden):
        return (self.ln_f(self.block(hidden)) @ self.embedding.T).transpose(1, 2)


def load_gpt():
    from transformers import AutoModel

    # With no mask, only this attention is causal.
    options = {"attn_implementation": "sdpa", "attn_pdrop": 0.0, "resid_pdrop": 0.0}
    return AutoModel.from_pretrained(GPT, **options).eval()


def cached(path, compute):
    if not path.exists():
        with torch.no_grad():
            result = compute()
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(result, path)
    return torch.load(path)
