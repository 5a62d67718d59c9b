"""The figures behind the training curves."""

import time
from collections.abc import Iterator

import torch
import torch.distributed as dist


class Meter:
    """Sums over the steps since `restart`. The losses stay on their device until they are read."""

    def __init__(self, device: torch.device, unit: str) -> None:
        self._device, self._unit = device, unit
        self.restart()

    def restart(self) -> None:
        self.losses: list[torch.Tensor] = []  # of each pass
        self._units, self._waited, self._began = 0, 0.0, time.perf_counter()

    def wait_for[Item](self, items: Iterator[Item]) -> Item:
        asked = time.perf_counter()
        item = next(items)
        self._waited += time.perf_counter() - asked
        return item

    def add(self, summed_loss: torch.Tensor, units: int) -> None:
        self.losses.append(summed_loss.detach().float())
        self._units += units

    def read(self) -> dict[str, float]:
        """Over all workers, each of which must call this."""
        totals = torch.cat(
            [torch.stack(self.losses).sum()[None], torch.tensor([self._units, self._waited], device=self._device)]
        )
        dist.all_reduce(totals)
        loss, units, waited = totals.tolist()
        elapsed, waited = time.perf_counter() - self._began, waited / dist.get_world_size()
        return {
            "train/loss": loss / units,
            f"speed/{self._unit}_per_second": units / elapsed,
            "speed/data_wait_seconds": waited,
            "speed/data_wait_share": waited / elapsed,
        }
