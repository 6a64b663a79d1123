"""Read a `torch.save` file without importing or calling anything that the file names.

`torch.load(weights_only=True)` rejects the non-zip format, in which older backbones are published,
and pickle protocols above 2. This reader accepts both, and builds only tensors and containers.
"""

import io
import pickle
import re
import zipfile
from collections import OrderedDict
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from lfzoo.errors import WeightsError, format_truncated_list

_ZIP_SIGNATURE = b"PK\x03\x04"
# Values that training loops store with the weights. They are skipped without an error.
_IGNORED_GLOBALS = re.compile(
    r"numpy\..+|torch\.(device|_utils\.\w+|serialization\._get_layout)|collections\.Counter"
    r"|(builtins|__builtin__)\.(bytes|bytearray|complex|set|frozenset)"
)


class _Placeholder:
    """Replaces a class or function that a file names. It only stores its arguments."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args = args

    def _ignore_call(self, *args: Any) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore_call


def _rebuild_tensor(storage_tensor: Tensor, offset: int, size: Any, stride: Any, *_: Any) -> Tensor:
    return torch.as_strided(storage_tensor, size, stride, offset)  # checks the storage's bounds


def _rebuild_typed_tensor(storage_tensor: Tensor, *args: Any) -> Tensor:
    offset, size, stride, _, _, dtype, *_ = args
    return _rebuild_tensor(Tensor.view(storage_tensor, dtype), offset, size, stride)


def _rebuild_numpy_scalar(dtype: _Placeholder, content: bytes | str) -> Any:
    if isinstance(content, str):  # Python 2's bytes
        content = content.encode("latin1")
    return np.frombuffer(content, str(dtype.args[0])).item() if content else ""


_CONSTRUCTORS: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": lambda text, _: str.encode(text, "latin1"),  # bytes in protocol 2
    "numpy.core.multiarray.scalar": _rebuild_numpy_scalar,
    "numpy._core.multiarray.scalar": _rebuild_numpy_scalar,
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v3": _rebuild_typed_tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda tensor, *_: tensor,  # XLA
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, args, __: rebuild(*args),
}
_DTYPES = {
    **{f"torch.{name}": v for name, v in vars(torch).items() if isinstance(v, torch.dtype)},
    "torch.storage.UntypedStorage": torch.uint8,
}


class _TensorUnpickler(pickle.Unpickler):
    """Allocates each storage that the pickle refers to; `read_storage` then fills it."""

    def __init__(self, input_stream: IO[bytes]) -> None:
        super().__init__(input_stream, encoding="latin1")
        self.unread_storages: dict[str, Tensor] = {}
        self.rejected_globals: set[str] = set()

    def find_class(self, module: str, name: str) -> Any:
        # Callables are new objects on each call, because a pickle can set their attributes.
        full_name = f"{module}.{name}"
        if full_name in _CONSTRUCTORS:
            return partial(_CONSTRUCTORS[full_name])
        if full_name in _DTYPES:
            return _DTYPES[full_name]
        if re.fullmatch(r"torch\.(cuda\.)?\w+Storage", full_name):
            return torch.serialization.StorageType(name).dtype
        if full_name != "torch.Tensor" and not _IGNORED_GLOBALS.fullmatch(full_name):
            self.rejected_globals.add(full_name)
        return type("Placeholder", (_Placeholder,), {})

    def persistent_load(self, persistent_id: Any) -> Any:
        if persistent_id[0] != "storage":  # the class of a pickled module, in the non-zip format
            return persistent_id[1]
        _, dtype, key, _, element_count, *view_metadata = persistent_id
        if any(view_metadata):
            raise ValueError("the storage views of PyTorch 0.3 are not supported")
        if key not in self.unread_storages:
            byte_count = element_count * dtype.itemsize
            self.unread_storages[key] = torch.empty(byte_count, dtype=torch.uint8, device="cpu")
        return self.unread_storages[key].view(dtype)

    def read_storage(self, key: str, input_stream: Any) -> None:
        buffer = self.unread_storages.pop(key).numpy()
        if input_stream.readinto(buffer) != len(buffer):
            raise EOFError(f"storage {key} has fewer than {len(buffer)} bytes")


def _read_zip_format(input_stream: IO[bytes]) -> tuple[Any, set[str]]:
    with zipfile.ZipFile(input_stream) as archive:
        records = {record.filename.partition("/")[2]: record for record in archive.infolist()}
        for record in records.values():
            if record.CRC == 0:  # saved after torch.serialization.set_crc32_options(False)
                del record.CRC
        if "byteorder" in records and archive.read(records["byteorder"]) != b"little":
            raise ValueError("big-endian files are not supported")
        unpickler = _TensorUnpickler(io.BytesIO(archive.read(records["data.pkl"])))
        content = unpickler.load()
        for key in list(unpickler.unread_storages):
            with archive.open(records[f"data/{key}"]) as record_stream:
                unpickler.read_storage(key, record_stream)
    return content, unpickler.rejected_globals


def _read_legacy_format(input_stream: IO[bytes]) -> tuple[Any, set[str]]:
    """Read five pickles (three of header, the content, the storage keys), then the storages."""
    if _TensorUnpickler(input_stream).load() != torch.serialization.MAGIC_NUMBER:
        raise ValueError("it does not start with the magic number of torch.save")
    for _ in ("protocol version", "system information"):
        _TensorUnpickler(input_stream).load()
    unpickler = _TensorUnpickler(input_stream)
    content = unpickler.load()
    for key in _TensorUnpickler(input_stream).load():
        input_stream.read(8)  # the element count, which the pickle also has
        unpickler.read_storage(key, input_stream)
    if unpickler.unread_storages:
        raise EOFError(f"{len(unpickler.unread_storages)} storages are missing")
    return content, unpickler.rejected_globals


def read_pickled(path: Path) -> Any:
    """Return the tensors, containers and scalars of a `torch.save` file, on the CPU.

    Args:
        path: A file in the zip or the non-zip format, with any pickle protocol.

    Raises:
        WeightsError: If the file is corrupt or contains other objects. The hyperparameters of a
            Lightning checkpoint may be any objects, and are skipped.
    """
    try:
        with path.open("rb") as input_stream:
            is_zip_format = input_stream.peek().startswith(_ZIP_SIGNATURE)
            read_content = _read_zip_format if is_zip_format else _read_legacy_format
            content, rejected_globals = read_content(input_stream)
    except Exception as error:  # a corrupt pickle can raise any exception type
        raise WeightsError(
            f"{path} is truncated or not a checkpoint ({type(error).__name__}: {error}); "
            "download or save it again"
        ) from error
    is_lightning = isinstance(content, dict) and "pytorch-lightning_version" in content
    if rejected_globals and not is_lightning:
        raise WeightsError(
            f"{path} contains {format_truncated_list(sorted(rejected_globals))}; objects other "
            "than tensors, containers and scalars are never loaded, so save only the state_dict()"
        )
    return content
