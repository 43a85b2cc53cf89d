"""How far training has come within a task."""

import torch
from torch import Tensor

from nc_extension import seeds
from nc_extension.errors import InputError
from nc_extension.methods.base import Method

PROGRESS_KEYS = ("losses", "rng.cpu", "rng.cuda")


class TaskProgress:
    """The steps taken so far, their losses, and torch's global random stream."""

    def __init__(self, method: Method) -> None:
        self._device, self._seed = method.device, method.settings.seed
        self.losses = torch.zeros(method.steps_per_task, device=method.device)
        """Each step's loss. They stay on the device, so that recording one never waits for it."""
        self.steps_done = 0

    def begin(self, task: int) -> None:
        """Start from step 0, with a random stream that is the same in a resumed run."""
        torch.manual_seed(seeds.torch_seed(self._seed, "dropout", task))
        self.steps_done = 0

    def add(self, loss: Tensor | float) -> Tensor:
        """Count a step, and return its loss as it is recorded."""
        self.losses[self.steps_done] = torch.as_tensor(loss).detach()
        self.steps_done += 1
        return self.losses[self.steps_done - 1]

    def latest(self, count: int) -> list[Tensor]:
        return [*self.losses[self.steps_done - count : self.steps_done]]

    def state(self) -> dict[str, Tensor]:
        state = {"losses": self.losses[: self.steps_done], "rng.cpu": torch.get_rng_state()}
        if self._device.type == "cuda":
            state["rng.cuda"] = torch.cuda.get_rng_state(self._device)
        return state

    def joined_with(self, of_method: dict[str, Tensor]) -> dict[str, Tensor]:
        """Merge this state with a method's, into the form that checkpoints hold."""
        if taken := of_method.keys() & set(PROGRESS_KEYS):
            raise InputError(
                f"the trainer saves {min(taken)!r} itself; use another key in your method's state()"
            )
        return of_method | self.state()

    def restore(self, state: dict[str, Tensor]) -> None:
        self.steps_done = len(state["losses"])
        self.losses[: self.steps_done] = state["losses"]
        torch.set_rng_state(state["rng.cpu"])
        if self._device.type == "cuda" and "rng.cuda" in state:
            torch.cuda.set_rng_state(state["rng.cuda"], self._device)
