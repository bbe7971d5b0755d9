"""Collectives by NCCL, through cupy: on the step's stream, and so inside its graph."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ....common.errors import Diagnosis, brief
from ..membership.member import Member, PeerLost
from .interface import Collectives, Transfers


def open_nccl() -> Any:
    try:
        import cupy
        from cupy.cuda import nccl
    except ImportError as error:
        because = f"cupy cannot be imported: {brief(error)}"
    else:
        if nccl.available and int(cupy.__version__.split(".")[0]) >= 14:
            return nccl
        because = f"cupy {cupy.__version__} is older than 14" if nccl.available else "cupy cannot load libnccl.so.2"
    fix = "install Tokenyard with its cuda12 or cuda13 extra, or use the slower --collectives gloo"
    raise Diagnosis("cannot use NCCL", where="connecting the ranks", because=because, fix=fix)


def mapped_library() -> str:
    """Which build this process has loaded. Several may be installed, and the first to be loaded wins."""
    for name in ("libnccl.so.2", "librccl.so.1", "librccl.so"):
        with contextlib.suppress(OSError, AttributeError):
            ask = ctypes.CDLL(name, os.RTLD_NOLOAD).ncclGetVersion
            code, found = ctypes.c_int(), (ctypes.c_char_p * 4)()  # A Dl_info, which starts with the path.
            ask(ctypes.byref(code))
            ctypes.CDLL(None).dladdr(ask, found)
            version = f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"
            return f"{name[3:7].upper()} {version}, from {(found[0] or b'?').decode(errors='replace')}"
    return "the NCCL that is built into torch"


class NcclCollectives(Collectives):
    """The current device must be this rank's. NCCL has no timeout here: the group detects hangs."""

    def __init__(self, member: Member, name: str, rank: int, size: int, stream: int) -> None:
        super().__init__(rank, size)
        self._nccl = nccl = open_nccl()
        self._stream, self._heart = stream, member.heart
        self._types = {
            torch.bfloat16: nccl.NCCL_BFLOAT16,
            torch.float16: nccl.NCCL_FLOAT16,
            torch.float32: nccl.NCCL_FLOAT32,
            torch.int32: nccl.NCCL_INT32,
        }
        self._failure, self._polling = "", threading.Lock()
        self._communicator: Any = None
        if rank == 0:
            with self._calling():
                unique_id = nccl.get_unique_id()
            member.put(name, unique_id)
        unique_id = member.get(name)
        with self._calling():
            self._communicator = nccl.NcclCommunicator(size, unique_id, rank)

    def all_reduce(self, x: Tensor) -> None:
        address, count, kind = self._describe(x)
        with self._calling():
            self._communicator.allReduce(address, address, count, kind, self._nccl.NCCL_SUM, self._stream)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        address, count, kind = self._describe(x)
        with self._calling():
            self._communicator.allGather(address, self._describe(out)[0], count, kind, self._stream)

    def exchange(self, sends: Transfers, receives: Transfers) -> None:
        with self._calling():
            self._nccl.groupStart()
            for call, transfers in ((self._communicator.send, sends), (self._communicator.recv, receives)):
                for other, tensor in transfers:
                    call(*self._describe(tensor), other, self._stream)
            self._nccl.groupEnd()

    def check(self) -> None:
        with self._polling, self._errors():  # An abort frees what a poll reads, so none may start after one.
            self._communicator.check_async_error()

    def abort(self) -> None:
        with self._polling:
            self._failure = self._failure or "another rank's error"
        threading.Thread(target=self._communicator.abort, daemon=True).start()  # It may never return.

    def _describe(self, tensor: Tensor) -> tuple[int, int, int]:
        assert tensor.is_contiguous()
        return tensor.data_ptr(), tensor.numel(), self._types[tensor.dtype]

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        with self._heart.waiting(), self._errors():
            yield

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        if not self._failure:
            try:
                yield
                return
            except (self._nccl.NcclError, KeyError) as error:  # cupy looks a status up in a table that lacks some.
                self._failure = self._failure or (f"status {error}" if isinstance(error, KeyError) else brief(error))
        raise PeerLost(f"NCCL failed with {self._failure}")
