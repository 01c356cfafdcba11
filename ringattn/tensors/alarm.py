"""Turn a call's results into NaN if the ranks' stamps differ, without the CPU waiting to see them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ringattn.tensors.tables import is_capturing, upload
from ringattn.tensors.triton_launcher import TENSORS_PER_LAUNCH
from ringattn.tensors.triton_support import suits_triton


class Alarm:
    """A flag on one device. It rings when one of a stamp's first three pairs adds up to more than `limit`."""

    def __init__(self, device: torch.device, limit: int) -> None:
        self._flag, self._limit, self._launch = upload(np.zeros(1, dtype=np.int64), device), limit, None
        self._blank = upload(np.zeros(8, dtype=np.int64), device)
        if suits_triton(device, torch.float32):
            from ringattn.tensors.alarm_triton import poison, write_stamp

            with torch.cuda.device(device):
                self._launch = poison(1, (self._blank, self._flag), (limit, *[0, 0] * TENSORS_PER_LAUNCH))
                self._write = write_stamp(1, (self._blank,), [0] * 8)

    def stamp(self, words: list[int], copies: int = 1) -> Tensor:
        """Eight words on the device, of which the last is zero, so many times over."""
        device = self._flag.device
        if self._launch is not None:
            stamps = torch.empty(8 * copies, dtype=torch.int64, device=device)
            with torch.accelerator.device_index(device.index):
                self._write(stamps.data_ptr(), copies, *words[:7])
            return stamps
        if is_capturing(device):  # A graph would keep a copy's address on the host, but it keeps numbers.
            return torch.stack([torch.full((), word, device=device) for word in words * copies])
        return torch.tensor(words * copies, device="cpu").to(device, non_blocking=True)

    def check(self, stamp: Tensor | None, results: Sequence[Tensor | None]) -> None:
        """Once it has rung, all results are overwritten, until `reset`."""
        stamp = self._blank if stamp is None else stamp
        if self._launch is None:
            self._flag.bitwise_or_((stamp[0:6:2] + stamp[1:6:2] > self._limit).any())
            if self._flag.is_cuda or self._flag.item():
                for result in results:
                    if result is not None and result.is_floating_point():
                        result.data.masked_fill_(self._flag[0] > 0, torch.nan)
            return
        spans: list[int] = []
        for result in results:
            if result is not None:
                storage = result.untyped_storage()
                spans += storage.data_ptr(), storage.nbytes()
        step, flag = 2 * TENSORS_PER_LAUNCH, self._flag.data_ptr()
        with torch.accelerator.device_index(self._flag.device.index):
            for start in range(0, len(spans) or 1, step):
                self._launch(stamp.data_ptr(), flag, self._limit, *(spans[start:] + [0] * step)[:step])

    def has_rung(self) -> bool:
        return bool(self._flag.item())

    def reset(self) -> None:
        self._flag.zero_()
