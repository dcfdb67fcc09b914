"""PyTorch's drawn programs, and its special cases. Each public function but `make` is a test."""

import copy
import io
import types

import torch
import torch.distributed.checkpoint as dcp
from drawn import Program, error_of, first_call, new_folder, restart, round_trip, start_afresh
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.optim import lr_scheduler

from tfx_k8s_trainer import worker
from tfx_k8s_trainer.worker._checkpoints import for_torch

_OPTIMIZERS = [
    lambda weights: optim.SGD(weights, 0.05, momentum=0.9),
    lambda weights: optim.Adam(weights, 0.05, amsgrad=True),
    lambda weights: optim.AdamW(weights, torch.tensor(0.05)),
    lambda weights: optim.NAdam(weights, 0.05),
    lambda weights: optim.Adagrad(weights, 0.05),
    lambda weights: optim.RMSprop(weights, 0.01, momentum=0.5),
    lambda weights: optim.Adafactor(weights, 0.05),
    lambda weights: optim.LBFGS(weights, 0.05, max_iter=2),
]
_SCHEDULES = [
    lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.8),
    lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 5),
    lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.StepLR(optimizer, 2)], [3]
    ),
]


class _Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.notes = {"calls": 0}

    def forward(self, rows):
        self.notes = {"calls": self.notes["calls"] + 1, "last": rows.detach().mean()}
        return rows * (1 + 0.01 * self.notes["calls"])

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def make(chance):
    torch.manual_seed(chance.randrange(100))
    dtype = chance.choice([torch.float32, torch.float64])
    middle = chance.choice([nn.BatchNorm1d(4), _Counting(), nn.Tanh()])
    model = nn.Sequential(nn.Linear(3, 4), middle, nn.Dropout(0.3), nn.Linear(4, 1)).to(dtype)
    words = nn.Embedding(5, 3, sparse=True, dtype=dtype)
    scale = nn.Parameter(torch.ones((), dtype=dtype))
    model[0].requires_grad_(False)
    thaw_at = chance.randint(1, 6)
    begin_at = chance.randint(1, 6)
    optimizers = [
        chance.choice(_OPTIMIZERS)([*model.parameters(), scale]),
        chance.choice(_OPTIMIZERS[:4])(model[3].parameters()),  # over the same weights, and it begins late
        optim.SparseAdam(words.parameters()),
    ]
    schedule = chance.choice(_SCHEDULES)(optimizers[0])
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
    generator = torch.Generator().manual_seed(1)

    def learn(parts, step):
        if step == thaw_at:
            model[0].requires_grad_(True)
            optimizers[1].add_param_group({"params": model[0].parameters(), "lr": 0.01})
        ids = torch.randint(5, [4], generator=generator)

        def loss():
            for optimizer in optimizers:
                optimizer.zero_grad()
            value = (model(words(ids)) * scale - 1).square().mean()
            value.backward()
            return value

        parts["best"] = optimizers[0].step(loss).item()
        if step >= begin_at:
            optimizers[1].step()
        scaler.scale(torch.ones(()))
        scaler.step(optimizers[2])
        scaler.update()
        schedule.step()
        parts["history"] = torch.cat([parts["history"], scale.detach()[None]])

    def show(parts):
        tensors = [*model.parameters(), *model.buffers(), words.weight, scale, parts["history"], torch.rand(1)]
        return [[tensor.tolist() for tensor in tensors], scaler.get_scale(), float(schedule.get_last_lr()[0])]

    objects = {"model": model, "words": words, "scale": scale, "optimizers": optimizers, "schedule": schedule}
    return Program({**objects, "scaler": scaler, "generator": generator, "history": torch.zeros(0)}, learn, show)


def what_cannot_come_back_is_refused_at_the_first_call():
    class Unloadable:
        def state_dict(self):
            return {}

    model = nn.Linear(1, 1)
    hidden = optim.lr_scheduler.ExponentialLR(optim.SGD(model.parameters()), 0.5).step
    assert "restore extra.1: the ExponentialLR there" in error_of(first_call, {"model": model, "extra": [0, hidden]})
    assert "restore extra.f: " in error_of(first_call, {"model": model, "extra": {"f": lambda: 0}})
    assert "no load_state_dict" in error_of(first_call, {"model": model, "extra": Unloadable()})
    assert "the Parameter there" in error_of(first_call, {"model": model, "averages": {model.bias: 0.0}})


def a_state_that_changes_its_structure_is_refused_at_the_save():
    model = nn.Linear(1, 1)
    checkpoints = first_call({"model": model, "best": None})
    assert "the Linear there" in error_of(checkpoints.save, 1, {"model": model, "best": copy.deepcopy(model)})
    assert "has lost best" in error_of(checkpoints.save, 1, {"model": model})


def values_come_back_as_they_were_saved():
    model = nn.Linear(1, 1)
    saved = {"model": model, "best": torch.tensor(0.87), "sparse": torch.eye(2).to_sparse(), "added": {1, 2}}
    state = round_trip(saved, {"model": model, "best": torch.tensor(0), "sparse": None})
    assert torch.equal(state["best"], saved["best"])
    assert torch.equal(state["sparse"].to_dense(), torch.eye(2))
    assert state["added"] == {1, 2}


def another_model_is_a_misfit():
    def state(model):
        return {"model": model, "optimizer": optim.Adam(model.parameters())}

    saved = state(nn.Linear(2, 2))
    assert "torch.float32, not torch.bfloat16" in error_of(round_trip, saved, state(nn.Linear(2, 2).bfloat16()))
    assert "shape" in error_of(round_trip, {"model": nn.Linear(2, 2)}, {"model": nn.Linear(2, 3)})
    assert "bias" in error_of(round_trip, {"model": nn.Linear(2, 2)}, {"model": nn.Linear(2, 2, bias=False)})
    swapped = state(nn.Linear(2, 2))
    swapped["optimizer"].param_groups[0]["params"].reverse()
    assert "other parameters" in error_of(round_trip, saved, swapped)


def a_scheduler_may_be_made_after_the_restore_and_a_layer_may_be_lazy():
    def state():
        model = nn.LazyLinear(2)
        return types.SimpleNamespace(model=model, optimizer=optim.SGD(model.parameters(), 0.5))

    saved = state()
    checkpoints = first_call(saved)
    saved.model(torch.ones(3))
    lr_scheduler.ExponentialLR(saved.optimizer, 0.5)
    checkpoints.save(1, saved)
    checkpoints.wait()
    restart()
    given = state()
    worker.Checkpoints().restore(given)
    assert given.optimizer.param_groups[0]["initial_lr"] == 0.5
    assert torch.equal(given.model.weight, saved.model.weight)


def a_series_beside_the_loop_does_not_move_its_draws():
    start_afresh()
    state = {"model": nn.Linear(1, 1)}
    last = worker.Checkpoints(every_steps=1, name="last")
    best = worker.Checkpoints(name="best")
    last.step(1, state)
    expected = torch.rand(1)
    best.save(2, state)
    best.wait()
    for names in (["last", "best"], ["best", "last"]):
        restart()
        for name in names:
            worker.Checkpoints(name=name).restore(state)
        assert torch.rand(1) == expected


def format_1_restores_with_what_it_pickled_below_the_top_level():
    def state():
        model = nn.Linear(2, 2)
        return {"model": model, "optimizer": optim.Adam([model.weight]), "more": [optim.Adam([model.bias])], "seen": 0}

    def learn(state):
        state["model"].zero_grad()
        state["model"](torch.ones(2)).square().sum().backward()
        state["optimizer"].step()
        state["more"][0].step()
        return [weight.tolist() for weight in state["model"].parameters()]

    saved = state()
    learn(saved)
    model, optimizer = get_state_dict(nn.ModuleDict({"model": saved["model"]}), [saved["optimizer"]])
    others = io.BytesIO()
    torch.save({"more": saved["more"], "seen": 1}, others)
    folder = new_folder()
    dcp.save({"model": model, "optimizer": optimizer, "others": others.getvalue()}, checkpoint_id=folder)
    given = state()
    restored = for_torch.Format(given).restore(folder, given)
    assert restored["seen"] == 1
    assert learn(restored) == learn(saved)
