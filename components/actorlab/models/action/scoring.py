"""Running a model over people, for validation, evaluation and prediction alike."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
import torch

from actorlab.core.hardware import Hardware
from actorlab.models.action.bank import Bank
from actorlab.models.action.batches import Batch, Features, Pick, Reader, Seating
from actorlab.models.action.card import ModelCard
from actorlab.models.action.mirroring import mirrored_classes
from actorlab.models.action.model import ActionNetwork
from actorlab.models.action.windows import Windows, gathered
from actorlab.video.clips import Look
from actorlab.video.crops import Cutter

Loaded = tuple[np.ndarray, Batch]  # the numbers of its keyframes


@dataclass(frozen=True)
class Scorer:
    card: ModelCard
    network: ActionNetwork
    hardware: Hardware
    reader: Reader
    bank: Bank | None = None
    share: tuple[int, int] = (0, 1)  # this worker's number, and how many there are; the others' people get 0

    def chances(
        self, labelled: np.ndarray, looks: list[Look], on_progress: Callable[[int], object] = lambda people: None
    ) -> np.ndarray:
        """(people, classes), averaged over the looks. It is 0 where `labelled`, of that shape, is False."""
        card, total = self.card, np.zeros(labelled.shape)
        known = torch.from_numpy(card.with_background(labelled, True))
        for look in looks:
            logits, mine = torch.zeros(known.shape), torch.zeros(len(known), 1, dtype=torch.bool)
            for rows, part in self._logits(look):
                logits[rows], mine[rows] = part, True
                on_progress(len(rows))
            if look.flip:
                logits[:, : len(card.classes)] = logits[:, mirrored_classes(list(card.classes), card.clip)]
            total += card.objective.probabilities(logits, known & mine)[:, : len(card.classes)].numpy()
        return total / len(looks)

    @torch.no_grad()
    def _logits(self, look: Look) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        keyframes, remembers = self.reader.keyframes, self.card.action.interaction.remembers
        mine = slice(self.share[0], None, self.share[1])
        if remembers:
            runs = [keyframes.of_video(video) for video in range(len(keyframes.videos))[mine]]
        else:
            runs = [np.arange(len(keyframes.counts))[mine]]
        batches = [batch for run in runs for batch in keyframes.in_batches(run)]
        loaded = zip(batches, self.hardware.prefetch(partial(self._read, look), batches), strict=True)
        for numbers, batch in self._with_memory(loaded) if remembers else loaded:
            if self.bank:
                batch = batch._replace(bank=self.bank.read(keyframes, numbers))
            with self.hardware.autocast():
                logits, _ = self.network(batch.to(self.hardware.device))
            yield np.concatenate([keyframes.rows_of(number) for number in numbers]), logits.cpu()

    def _with_memory(self, loaded: Iterable[Loaded]) -> Iterator[Loaded]:
        """The first of two passes: a whole video is encoded before the head sees any of it."""
        keyframes, settings = self.reader.keyframes, self.card.action.interaction
        windows = Windows(keyframes, settings.people)
        for _, video in groupby(loaded, lambda one: keyframes.video_of[one[0][0]]):
            encoded, remembered = [], []
            for numbers, batch in video:
                with self.hardware.autocast():
                    features = self.network.encode(batch.to(self.hardware.device))
                remembered.append(self.network.over_time(features.actors).cpu()[batch.seating.seats < settings.people])
                encoded.append((numbers, Batch(Features(*(one.cpu() for one in features)), batch.seating)))
            table, first_row = torch.cat(remembered).numpy(), windows.starts[encoded[0][0][0]]
            for numbers, batch in encoded:
                rows = windows.around(keyframes, numbers, 2 * settings.reach + 1) - first_row
                yield numbers, batch._replace(memory=torch.from_numpy(gathered(table, rows)))

    def _read(self, look: Look, numbers: np.ndarray, cutter: Cutter) -> Batch:
        picks = [Pick(number, self.reader.keyframes.rows_of(number), look) for number in numbers]
        return Batch(self.reader.read(picks, cutter), Seating.of(picks))
