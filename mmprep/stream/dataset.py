"""Shards as a map-style dataset."""

import os
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Literal, Self

import torch
from torch.utils.data import Dataset, get_worker_info

from mmprep import storage
from mmprep.errors import SettingsError
from mmprep.format.manifest import File, PackManifest, read_manifest, require_whole
from mmprep.settings import suggest
from mmprep.stream.balance import BalancedOrder, read_costs, steps_to_sort
from mmprep.stream.fetch import PackCache, PackFetcher
from mmprep.stream.order import EpochOrder, PackAddress, PackSelection, sources_in
from mmprep.stream.pack import Pack


class PackedDataset(Dataset[Pack]):
    """One rank's packs, already shuffled: use a DataLoader without a sampler or `shuffle`.

    Ranks get disjoint packs and equal lengths. The last `packs % world_size` of an epoch's order
    are left out, and they are other ones in each epoch. With `drop_last=False` the last step is
    filled up with the order's first packs instead. With `media=False` only tokens are read, for
    pipeline stages that have no encoder.

    For evaluation, `source` leaves targets only to one input of the mixture, and `once` only to one
    copy of each sample, over all ranks. Packs that then have none are not read.

    `folder` may be an fsspec URL. Each worker then fetches `read_ahead` packs early, 4 by default.
    `cache` is a local folder that keeps up to `cache_gb` of them for later epochs.

    With `balance=N`, each N packs in a row cost the model about the same, so that ranks do not wait
    for each other. N is the number of ranks that take different packs.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        subset: Literal["train", "validation"] = "train",
        source: str | None = None,
        once: bool = False,
        drop_last: bool = True,
        media: bool = True,
        read_ahead: int | None = None,
        cache: str | os.PathLike[str] | None = None,
        cache_gb: float = 20.0,
        balance: int | None = None,
    ) -> None:
        self.folder = storage.absolute(os.fspath(folder))
        self.manifest = read_manifest(self.folder, PackManifest)
        require_whole(self.folder, self.manifest)
        self._shards = self._subset(subset)
        if not 0 <= rank < world_size:
            raise SettingsError(f"rank={rank} must be from 0 to below world_size={world_size}")
        self.rank, self.world_size = rank, world_size
        self.subset, self.drop_last, self.media = subset, drop_last, media
        self._digest = self.manifest.digest()
        self.read_ahead = 4 * storage.is_remote(self.folder) if read_ahead is None else read_ahead
        if self.read_ahead < 0 or not cache_gb > 0:
            raise SettingsError("read_ahead must be at least 0, and cache_gb above 0")
        local = None if cache is None else PackCache(os.path.abspath(cache), int(cache_gb * 1e9))
        self._fetcher = PackFetcher(self.folder, self.manifest, self._shards, media, local)
        if balance is not None and (type(balance) is not int or balance < 1):
            raise SettingsError(
                f"balance={balance!r} must be a number of packs, such as world_size"
            )
        self.balance = balance or 1
        self._select(source, once, seed)

    def _select(self, source: str | None, once: bool, seed: int) -> None:
        self.source, self.once, self.drop_last = source, once, self.drop_last and not once
        self._selection = PackSelection(
            self.folder, self.manifest, self.subset, self._shards, source, once
        )
        self.packs = sum(self._selection.counts)
        if self.drop_last and self.packs < self.world_size:
            raise SettingsError(
                f"{self.folder} has {self.packs} pack(s) for world_size={self.world_size}; "
                "pack more data or with a lower --seq-len, or repeat packs with drop_last=False"
            )
        self._new_order: Callable[[int, int], EpochOrder] = partial(
            EpochOrder, self._selection.counts
        )
        if self.balance > 1:
            costs = self._selection.chosen(read_costs(self.folder, self.manifest, self._shards))
            steps = steps_to_sort(costs, self.balance)
            self._new_order = partial(BalancedOrder, costs, size=self.balance, steps=steps)
        self._last: int | None = None
        # Seed, epoch and start, in shared memory, so that changes reach persistent workers.
        self._state = torch.tensor([seed, 0, 0], device="cpu").share_memory_()
        self._order: tuple[tuple[int, int], EpochOrder] | None = None

    def counted_once(self, source: str | None = None) -> Self:
        """This dataset from its start, with `once=True`, and with `source` if that is given."""
        other = copy(self)
        other._fetcher = copy(self._fetcher)
        other._select(self.source if source is None else source, True, int(self._state[0]))
        return other

    def with_sources(self) -> Self:
        """This dataset, as far as it has come, with packs that know their documents' sources."""
        other = copy(self)
        other._fetcher = copy(self._fetcher)
        other._selection = PackSelection(
            self.folder, self.manifest, self.subset, self._shards, self.source, self.once, True
        )
        return other

    def by_source(self) -> dict[str, Self]:
        """Each source's samples, counted once. As an `eval_dataset`, it gives each one's loss."""
        names = sources_in(self.manifest, self.subset) if self.source is None else [self.source]
        return {name: self.counted_once(name) for name in names}

    def check(self, model: torch.nn.Module, tokenizer: Any = None, *, packed: bool = True) -> None:
        """Refuses a model of another family, vocabulary or media geometry than the shards'.

        Also one whose kernel cannot serve them, or that would mix the documents of a packed row.
        Only its `tokenizer`, or its processor, can tell two vocabularies of one size apart.
        """
        # Here, since the families import the decoders.
        from mmprep.stream.check import check_model, check_tokenizer

        check_model(self.folder, self.manifest.model, model, packed)
        if tokenizer is not None:
            check_tokenizer(self.folder, self.manifest, tokenizer)

    def _subset(self, name: str) -> list[File]:
        subsets = {"train": self.manifest.parts, "validation": self.manifest.validation_shards()}
        if name not in subsets:
            raise SettingsError(f"unknown subset {name!r}; {suggest(name, subsets)}")
        if not subsets[name]:
            raise SettingsError(
                f"{self.folder} holds nothing out; pack with --validation SHARE or --held-out DIR"
            )
        return subsets[name]

    @property
    def left_out(self) -> int:
        """How many packs no rank gets in this epoch."""
        return self._remaining() % self.world_size if self.drop_last else 0

    @property
    def repeated(self) -> int:
        """How many packs are given again to fill this epoch's last step."""
        return 0 if self.once else max(len(self) * self.world_size - self._remaining(), 0)

    def set_epoch(self, epoch: int) -> None:
        """Setting the epoch that a loaded state is in keeps that state's position."""
        if epoch != self._state[1]:
            self._state[1], self._state[2] = epoch, 0

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        """`steps` counts the packs that this rank has used since the epoch began or was resumed.

        torchdata's StatefulDataLoader gives none, since it keeps that count itself.
        """
        if steps is not None and not 0 <= steps <= len(self):
            raise SettingsError(f"steps={steps} must be from 0 to the epoch's length, {len(self)}")
        seed, epoch, start = self._state.tolist()
        state = {
            "seed": seed,
            "epoch": epoch,
            "consumed": min(start + (steps or 0) * self.world_size, self.packs),
            "subset": self._name(),
            "digest": self._digest,
        } | ({"balance": self.balance} if self.balance > 1 else {})
        return state | {"loader_ranks": self.world_size} if steps is None else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on after the consumed packs, with any number of ranks and workers."""
        if (state["digest"], state["subset"]) != (self._digest, self._name()):
            raise SettingsError(
                f"this state was saved from other shards than the {self._name()} ones of "
                f"{self.folder}; open those, or start a new epoch without it"
            )
        # At an epoch's start or end, no order has to be continued.
        if (balance := state.get("balance", 1)) != self.balance and (
            "loader_ranks" in state or 0 < state["consumed"] < self.packs
        ):
            raise SettingsError(
                f"this state was saved with balance={balance if balance > 1 else None}, which "
                "gives its epoch another order; keep that until the epoch ends"
            )
        if "loader_ranks" in state:
            _, epoch, start = self._state.tolist()
            # The loader restores late, when it is iterated. If its epoch was over by then, and
            # `set_epoch` has begun the next, going back would replay the old one.
            if epoch > state["epoch"]:
                self._state[0] = state["seed"]
                return
            if (state["loader_ranks"], state["consumed"]) != (self.world_size, start):
                raise SettingsError(
                    f"this state lacks `steps`, so it fits only world_size={state['loader_ranks']} "
                    f"and an epoch begun at pack {state['consumed']}; to resume otherwise, save "
                    "and load dataset.state_dict(steps=n)"
                )
        self._state.copy_(torch.tensor([state["seed"], state["epoch"], state["consumed"]]))

    def _name(self) -> str:
        return self.subset + f" {self.source}" * bool(self.source) + " (once)" * self.once

    def _remaining(self) -> int:
        return self.packs - int(self._state[2])

    def __len__(self) -> int:
        steps, tail = divmod(self._remaining(), self.world_size)
        if self.once and self.manifest.model.generation:
            return steps + (self.rank < tail)  # It has no targets to take from a filling pack.
        return steps + (tail > 0 and not self.drop_last)

    def __getitem__(self, index: int) -> Pack:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Pack]:
        """What a DataLoader calls for a batch."""
        steps = [range(len(self))[index] for index in indices]
        seed, epoch, start = self._state.tolist()
        if self._order is None or self._order[0] != (seed, epoch):
            self._order = (seed, epoch), self._new_order(seed, epoch)
        order = self._order[1]

        def position(step: int) -> int:
            return int(start) + step * self.world_size + self.rank

        def place(step: int) -> PackAddress:
            return self._selection.place(*order[position(step) % self.packs])

        # A DataLoader deals batches to its workers in turn. What this process asked for last
        # shows the stride, also where a sampler deals to ranks.
        worker = get_worker_info()
        stride = steps[0] - self._last if self._last is not None else 0
        stride = stride if stride > 0 else len(steps) * (worker.num_workers if worker else 1)
        self._last = steps[0]
        later = (step + turn * stride for turn in range(1, self.read_ahead + 1) for step in steps)
        coming = [place(step) for step in islice(later, self.read_ahead) if step < len(self)]
        places, packs = list(map(place, steps)), []
        for step, address, pack in zip(
            steps, places, self._fetcher.get(places, coming), strict=True
        ):
            pack = self._selection.applied(pack, address)
            if self.once and position(step) >= self.packs:
                pack = pack.skipping()
            packs.append(replace(pack, draw=f"{seed} {epoch} {address[0]} {address[1]}"))
        return packs


def step_order(dataset: PackedDataset, packs_per_step: int) -> dict[str, Any]:
    """For a trainer that counts its steps itself: all that decides which packs they stand for."""
    state = dataset.state_dict(steps=0)
    data = {"shards": state["digest"], "subset": state["subset"], "seed": state["seed"]}
    return data | {"packs per step": packs_per_step, "balance": dataset.balance}
