"""The ways in which trainers and libraries put a model's weights in a folder."""

import shutil

import huggingface_hub
import safetensors.torch
import torch

PICKLE, SAFETENSORS = "pytorch_model.bin", "model.safetensors"


def without_weights(source, folder):
    return shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)


def tensors_of(folder):
    return safetensors.torch.load((folder / SAFETENSORS).read_bytes())


def save_tensors(tensors, folder):
    safetensors.torch.save_file({name: each.clone() for name, each in tensors.items()}, folder / SAFETENSORS)


def save_pickle(tensors, folder, **options):
    torch.save(tensors, folder / PICKLE, **options)


def save_pickled_shards(tensors, folder):
    huggingface_hub.save_torch_state_dict(tensors, folder, max_shard_size="60KB", safe_serialization=False)
    assert (folder / f"{PICKLE}.index.json").exists()


def as_views(tensors):
    """In one flat buffer, as sharded optimizers keep them. The matrices are column-major, and vectors have gaps."""
    flat = torch.zeros(3 + sum(2 * each.numel() for each in tensors.values()), dtype=torch.bfloat16)
    views, start = {}, 3
    for name, tensor in tensors.items():
        room = flat[start : (start := start + 2 * tensor.numel())]
        if tensor.ndim == 1:
            views[name] = room[::2].copy_(tensor)
        else:
            views[name] = room[: tensor.numel()].view(tensor.mT.shape).mT.copy_(tensor)
    return views


def pickled_copy(source, folder, save=save_pickled_shards):
    save(tensors_of(source), without_weights(source, folder))
    return folder
