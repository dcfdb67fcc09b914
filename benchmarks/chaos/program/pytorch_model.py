"""The chaos run's network under DistributedDataParallel, with Adam and a schedule."""

import torch
from torch import distributed, nn

from training import DROPOUT, FEATURES, HIDDEN_UNITS


class Model:
    def __init__(self, seed, group):
        distributed.init_process_group("gloo")
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(FEATURES, HIDDEN_UNITS), nn.Tanh(), nn.Linear(HIDDEN_UNITS, 1))
        self._network = nn.parallel.DistributedDataParallel(layers.double())
        torch.manual_seed(seed)

    def initial_state(self):
        optimizer = torch.optim.Adam(self._network.parameters(), lr=0.003)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
        return {"model": self._network, "optimizer": optimizer, "schedule": schedule}

    def learn(self, state, batch):
        inputs = torch.tensor(batch["x"]).double() * (torch.rand(FEATURES) > DROPOUT)
        loss = nn.functional.mse_loss(self._network(inputs)[:, 0], torch.tensor(batch["y"]).double())
        state["optimizer"].zero_grad()
        loss.backward()
        state["optimizer"].step()
        state["schedule"].step()
        return state, loss

    def weights(self, state):
        return nn.utils.parameters_to_vector(self._network.parameters()).tolist()
