"""PyTorch's format for `Checkpoints`, with torch.distributed.checkpoint. It restores sharded state at any size."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._frameworks.pytorch.activity import ACTIVITY, CHECKPOINT_GROUP
from tfx_k8s_trainer.worker._checkpoints import replicas, store

# What DTensor, the first FSDP, Megatron and DeepSpeed set on a parameter that is one part of a whole.
_SHARD_MARKS = ("placements", "_fsdp_flattened", "tensor_model_parallel", "ds_id")


class Format:
    def __init__(self) -> None:
        # A group of its own, on the CPU, so that a save in the background never meets training's collectives.
        self._group = None
        if dist.is_available() and dist.is_initialized():
            self._group = dist.new_group(backend="gloo", group_desc=CHECKPOINT_GROUP)

    def save(self, folder: str, state: dict[str, Any]) -> Callable[[], object]:
        modules, optimizers, rest = _split(state)
        model, optimizer = get_state_dict(modules, optimizers)
        others = io.BytesIO()
        torch.save(
            {name: part.state_dict() if hasattr(part, "state_dict") else part for name, part in rest.items()}, others
        )
        parts = {"model": model, "optimizer": optimizer, "others": others.getvalue()}
        result: Callable[[], object] = dcp.async_save(parts, checkpoint_id=folder, process_group=self._group).result
        return result

    def restore(self, folder: str, state: dict[str, Any]) -> dict[str, Any]:
        modules, optimizers, rest = _split(state)
        model, optimizer = get_state_dict(modules, optimizers)
        reader = FsspecReader(folder) if _storage.is_uri(folder) else dcp.FileSystemReader(folder)
        saved = reader.read_metadata().state_dict_metadata
        store.compare({name for name in saved if name.startswith("model.")}, {f"model.{name}" for name in model})
        for name, tensor in model.items():
            if (shape := getattr(saved[f"model.{name}"], "size", None)) not in (None, getattr(tensor, "shape", None)):
                raise store.MisfitError(f"{name} has the shape {tuple(shape or ())}, not {tuple(tensor.shape)}")
        for name in list(optimizer.get("state", ())):  # a parameter that had no gradient yet has no state
            if not any(key.startswith(f"optimizer.state.{name}.") for key in saved):
                optimizer["state"][name] = {}
        parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "others": b""}
        try:
            dcp.load(parts, storage_reader=reader, process_group=self._group)
        except dcp.CheckpointException as error:
            if missing := next((str(it) for it, _ in error.failures.values() if "Missing key" in str(it)), None):
                raise store.MisfitError(missing.rstrip(".")) from None
            raise
        set_state_dict(modules, optimizers, model_state_dict=parts["model"], optim_state_dict=parts["optimizer"])
        others = torch.load(io.BytesIO(parts["others"]), weights_only=False)
        store.compare(set(others), set(rest))
        for name, part in rest.items():
            if hasattr(part, "load_state_dict"):
                part.load_state_dict(others.pop(name))
        return {**state, **others}

    def weights(self, state: dict[str, Any]) -> replicas.Weights:
        modules, optimizers, _ = _split(state)
        return weights_of(modules, optimizers)


def weights_of(model: Any, optimizers: list[Any]) -> replicas.Weights:
    """The parameters that are trained. Buffers may differ, and so may an average that only the chief keeps."""
    if _is_sharded(model):
        return replicas.Weights({})
    known = [*optimizers, *ACTIVITY.optimizers]
    updated = {id(it) for optimizer in known for group in optimizer.param_groups for it in group["params"]}
    trained = {
        name: parameter.detach()
        for name, parameter in model.named_parameters()
        if (not updated or id(parameter) in updated) and _is_trainable_replica(parameter)
    }
    samples = {
        name: replicas.WeightSample(tensor[replicas.middle_row(tensor.shape)].tolist(), tensor.element_size())
        for name, tensor in replicas.choose(trained).items()
    }
    return replicas.Weights(samples)


def _is_sharded(model: Any) -> bool:
    """By FSDP, or by tensor or pipeline parallelism."""
    has_shards = any(
        getattr(parameter, mark, False) is not False for parameter in model.parameters() for mark in _SHARD_MARKS
    )
    return has_shards or ACTIVITY.has_sent_to_a_peer


def _is_trainable_replica(parameter: Any) -> bool:
    is_plain = type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided and not parameter.is_meta
    is_left_to_the_rank = getattr(parameter, "_ddp_ignored", False)
    return is_plain and parameter.requires_grad and parameter.is_floating_point() and not is_left_to_the_rank


def _split(state: dict[str, Any]) -> tuple[Any, list[Any], dict[str, Any]]:
    modules = {name: part for name, part in state.items() if isinstance(part, torch.nn.Module)}
    optimizers = {name: part for name, part in state.items() if isinstance(part, torch.optim.Optimizer)}
    rest = {name: part for name, part in state.items() if name not in modules and name not in optimizers}
    return torch.nn.ModuleDict(modules), list(optimizers.values()), rest
