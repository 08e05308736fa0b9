"""A deep comparison of a loaded checkpoint with what torch.load makes of the same file."""

import struct
import types

import numpy as np
import torch

_BY_VALUE = (type(None), bool, int, str, bytes, range, slice, torch.Size, torch.device, np.dtype)
_BY_IDENTITY = (type, types.FunctionType, torch.dtype, torch.layout, torch.qscheme)
_STORAGES = (torch.TypedStorage, torch.UntypedStorage)
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


def assert_same(got, want, device="cpu", exact=True):
    """Asserts that `got` equals `want` in types, order, bits, attributes and object identity.

    The data of `got` must be on `device`, or, with None, wherever that of `want` is; a device
    without an index matches any index. What is meta in `want` must be meta in `got`. With `exact`,
    strides, offsets, whole storages and the sharing of storages must match too.
    """
    _Comparison(device, exact).run(got, want)


def storage_bytes(storage):
    """The bytes of an untyped storage on any device, as a CPU tensor."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).cpu()


def element_bytes(tensor):
    """The bytes of a dense tensor's elements in row-major order, as a CPU tensor."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    size = tensor.element_size()
    # Some dtypes have no copy kernel, so the elements are gathered as bytes.
    return storage_bytes(tensor.untyped_storage()).as_strided(
        (*tensor.shape, size),
        (*(step * size for step in tensor.stride()), 1),
        tensor.storage_offset() * size if tensor.numel() else 0,
    )


def _attributes(value):
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
    named = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **named}


class _Pairing:
    """A one-to-one relation between things in `got` and things in `want`."""

    def __init__(self, what):
        self.what = what
        self.by_got, self.by_want = {}, {}

    def is_new(self, where, got_key, want_key, keep_alive):
        entry = (where, keep_alive)
        first = self.by_got.setdefault(got_key, entry)
        wanted = self.by_want.setdefault(want_key, entry)
        assert first is wanted, (
            f"{where}: shares its {self.what} with {first[0]}, but should with {wanted[0]}"
        )
        return first is entry


class _Comparison:
    """Walks both graphs with a stack of its own, since they may be deep or cyclic."""

    def __init__(self, device, exact):
        self.device = None if device is None else torch.device(device)
        self.exact = exact
        self.objects, self.storages = _Pairing("identity"), _Pairing("storage")
        self.pending = []
        self.where = ""

    def run(self, got, want):
        self.pending.append(("result", got, want))
        while self.pending:
            self.where, got, want = self.pending.pop()
            self.value(got, want)

    def later(self, step, got, want):
        self.pending.append((self.where[-200:] + step, got, want))

    def equal(self, what, got, want):
        assert got == want, f"{self.where}: {what} is {got!r}, expected {want!r}"

    def value(self, got, want):
        self.equal("type", type(got), type(want))
        if isinstance(want, _BY_IDENTITY):
            self.equal("object", got, want)
        elif isinstance(want, np.generic):
            self.equal("scalar", (got.dtype, got.tobytes()), (want.dtype, want.tobytes()))
        elif isinstance(want, (float, complex)):
            self.equal("bits", *(struct.pack("dd", x.real, x.imag) for x in (got, want)))
        elif isinstance(want, _BY_VALUE):
            self.equal("value", got, want)
        elif self.objects.is_new(self.where, id(got), id(want), (got, want)):
            self.contents(got, want)

    def contents(self, got, want):
        if isinstance(want, _STORAGES):
            return self.bare_storage(got, want)
        attributes = _attributes(got), _attributes(want)
        self.equal("the list of attributes", *map(list, attributes))
        for name, value in attributes[1].items():
            self.later(f".{name}", attributes[0][name], value)
        if isinstance(want, torch.Tensor):
            with torch._C.DisableTorchFunctionSubclass():
                self.tensor(got, want)
        elif isinstance(want, dict):
            self.equal("length", len(got), len(want))
            for (got_key, got_item), (key, item) in zip(got.items(), want.items(), strict=True):
                self.later(f"[{key!r}]", got_item, item)
                self.later(" (a key)", got_key, key)
        elif isinstance(want, (list, tuple)):
            self.equal("length", len(got), len(want))
            for index, pair in enumerate(zip(got, want, strict=True)):
                self.later(f"[{index}]", *pair)
        elif isinstance(want, (set, frozenset)):
            self.later(" (members)", sorted(got, key=repr), sorted(want, key=repr))
        elif isinstance(want, np.ndarray):
            self.array(got, want)
        elif not attributes[1]:
            self.equal("state", got.__reduce_ex__(4)[1:3], want.__reduce_ex__(4)[1:3])

    def array(self, got, want):
        self.equal("dtype and shape", (got.dtype, got.shape), (want.dtype, want.shape))
        self.equal("writeable", got.flags.writeable, want.flags.writeable)
        if self.exact and want.size:
            self.equal("strides", got.strides, want.strides)
        if want.dtype.hasobject:
            self.later(".tolist()", got.tolist(), want.tolist())
        else:
            assert got.tobytes() == want.tobytes(), f"{self.where}: the elements differ"

    def placement(self, got, want):
        expected = want if self.device is None or want.type == "meta" else self.device
        self.equal("device", got.type, expected.type)
        if expected.index is not None and expected.type != "cpu":
            self.equal("device index", got.index, expected.index)

    def tensor(self, got, want):
        self.placement(got.device, want.device)
        for name in ("dtype", "layout", "requires_grad", "is_nested", "is_leaf"):
            self.equal(name, getattr(got, name), getattr(want, name))
        got, want = (x.detach() if type(x) is torch.nn.Parameter else x for x in (got, want))
        if want.is_nested:
            self.later(".unbind()", list(got.detach().unbind()), list(want.detach().unbind()))
            return
        self.equal("shape", got.shape, want.shape)
        if want.layout in _SPARSE_PARTS:
            if want.is_sparse:
                self.equal("coalesced", got.is_coalesced(), want.is_coalesced())
            for part in _SPARSE_PARTS[want.layout]:
                self.later(f".{part}()", getattr(got, part)(), getattr(want, part)())
            return
        if want.is_quantized:
            self.quantizer(got, want)
        if self.exact:
            for name in ("stride", "storage_offset", "is_conj", "is_neg"):
                self.equal(name, getattr(got, name)(), getattr(want, name)())
        is_wrapper = type(want).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if is_wrapper or got.is_meta:
            return
        if self.exact:
            self.storage(got.untyped_storage(), want.untyped_storage())
        elif want.is_quantized:
            self.bits(got.int_repr().cpu(), want.int_repr().cpu())
        elif want.numel():
            self.bits(element_bytes(got), element_bytes(want))

    def quantizer(self, got, want):
        self.equal("qscheme", got.qscheme(), want.qscheme())
        if want.qscheme() == torch.per_tensor_affine:
            self.equal("scale", got.q_scale(), want.q_scale())
            self.equal("zero point", got.q_zero_point(), want.q_zero_point())
            return
        self.equal("axis", got.q_per_channel_axis(), want.q_per_channel_axis())
        for name in ("q_per_channel_scales", "q_per_channel_zero_points"):
            self.equal(name, getattr(got, name)().tolist(), getattr(want, name)().tolist())

    def bare_storage(self, got, want):
        if isinstance(want, torch.TypedStorage):
            self.equal("dtype", got.dtype, want.dtype)
            got, want = got._untyped_storage, want._untyped_storage
        self.placement(got.device, want.device)
        if got.device.type != "meta":
            self.storage(got, want)

    def storage(self, got, want):
        self.equal("storage size", got.nbytes(), want.nbytes())
        # torch.load does not keep the sharing of empty storages.
        if want.nbytes() == 0:
            return
        if not self.exact or self.storages.is_new(self.where, got._cdata, want._cdata, (got, want)):
            self.bits(storage_bytes(got), storage_bytes(want))

    def bits(self, got, want):
        assert torch.equal(got, want), (
            f"{self.where}: the data differs, first at {(got != want).nonzero()[0].tolist()}"
        )
