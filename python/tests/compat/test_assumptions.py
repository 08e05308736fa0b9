"""What the package assumes of each private name of torch. No tensorlift function runs here."""

import copy
import inspect
import io
import pickle
import types
import warnings
import zipfile

import pytest
import torch
from test_guard_assumptions import GUARD_NAMES
from torch import nn
from torch.jit._script import script
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from tensorlift._compat import private, queries
from tensorlift._compat.lookup import Name

COVERED = set(GUARD_NAMES)


def assumes(*names, absent_before=None):
    """Marks the test of these names. They must exist, in every release from `absent_before` on."""
    COVERED.update(names)
    is_too_old = absent_before is not None and torch.__version__ < absent_before
    return pytest.mark.skipif(
        is_too_old and not all(name.find() for name in names),
        reason=f"torch before {absent_before} lacks it, and the package does without",
    )


def test_every_name_has_a_test_here():
    declared = {value for value in vars(private).values() if isinstance(value, Name)}
    assert sorted(name.path for name in declared - COVERED) == []


class Marked(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(2, 2)
        self.register_buffer("scale", torch.tensor(3.0))

    def forward(self, x):
        return self.inner(x) * self.scale


def typed(tensor):
    return queries.typed_storage(tensor.untyped_storage(), tensor.dtype)


@assumes(private.function_mode_count, private.dispatch_mode_count)
def test_modes_are_counted():
    def counts():
        return private.function_mode_count(), private.dispatch_mode_count()

    assert counts() == (0, 0)
    with torch.device("meta"):
        assert counts() == (1, 0)
    with Watching():
        assert counts() == (0, 1)


@assumes(private.privateuse1_name)
def test_the_private_back_end_has_the_name_of_its_devices(kind, device):
    assert private.privateuse1_name() == device.type == kind.backend


@assumes(private.empty_host_cache, absent_before="2.5")
@pytest.mark.skipif(torch.version.cuda is None, reason="only a build for a GPU pins memory")
def test_the_cache_of_pinned_memory_is_emptied_without_arguments():
    assert private.empty_host_cache() is None


@assumes(private.storage_use_count, absent_before="2.5")
def test_each_tensor_on_a_storage_counts_as_one_user():
    tensor = torch.ones(4)
    storage = tensor.untyped_storage()
    alone = private.storage_use_count(private.storage_id.of(storage))
    view = tensor[1:]
    assert private.storage_use_count(private.storage_id.of(view.untyped_storage())) == alone + 1


@assumes(private.swap_storage_memory, absent_before="2.16")
def test_a_storage_can_be_given_memory_that_can_be_resized():
    tensor = torch.frombuffer(bytearray(b"abcd"), dtype=torch.uint8)
    storage = tensor.untyped_storage()
    other, address = storage.clone(), tensor.data_ptr()
    private.swap_storage_memory(storage, other)
    assert other.data_ptr() == address
    assert bytes(tensor.resize_(9)[:4].tolist()) == b"abcd"


@assumes(private.storage_from_weak)
def test_a_weak_reference_gives_a_storage_only_while_a_tensor_has_it():
    tensor = torch.ones(4)
    weak, address = StorageWeakRef(tensor.untyped_storage()), tensor.data_ptr()
    view = tensor[1:].data
    tensor.data = torch.zeros(4)
    assert private.storage_from_weak(weak.cdata).data_ptr() == address
    del view
    assert private.storage_from_weak(weak.cdata) is None


@assumes(private.serialization_state, absent_before="2.5")
def test_skip_data_shows_in_the_threads_state():
    assert not queries.skips_data()
    with torch.serialization.skip_data():
        assert queries.skips_data()


@assumes(private.detect_fake_mode)
def test_a_fake_mode_is_told_from_other_modes():
    with Watching():
        assert not queries.is_faking()
    with torch._subclasses.FakeTensorMode():
        assert queries.is_faking()


@assumes(private.package_registry)
def test_the_registry_is_in_order_and_torchs_taggers_need_only_a_device():
    packages, storage = private.package_registry.get(), torch.UntypedStorage(1)
    assert [entry[0] for entry in packages] == sorted(entry[0] for entry in packages)
    on_gpu = types.SimpleNamespace(device=torch.device("cuda:1"))
    assert [tag for _, tagger, _ in packages if (tag := tagger(on_gpu))] == ["cuda:1"]
    assert packages[0][2](storage, "cpu") is storage


@assumes(private.open_archive_writer)
def test_the_archive_writer_takes_bytes_and_storages():
    buffer, storage = io.BytesIO(), torch.tensor([7, 8], dtype=torch.uint8).untyped_storage()
    with private.open_archive_writer(buffer) as writer:
        writer.write_record("a", b"text", 4)
        writer.write_record("b", storage, 2)
    with zipfile.ZipFile(buffer) as archive:
        assert (archive.read("archive/a"), archive.read("archive/b")) == (b"text", b"\7\10")


@assumes(private.storage_id, private.tensor_id)
def test_ids_are_those_of_the_cpp_objects():
    tensor = torch.ones(4)
    view, clone = tensor[1:], tensor.clone()
    ids = [private.storage_id.of(each.untyped_storage()) for each in (tensor, view, clone)]
    assert ids[0] == ids[1] != ids[2]
    assert private.tensor_id.of(tensor) != private.tensor_id.of(view)


@assumes(private.untyped_storage)
def test_a_typed_storage_wraps_and_unwraps_without_a_warning():
    tensor = torch.ones(4)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert private.untyped_storage.of(typed(tensor)) is tensor.untyped_storage()


@assumes(private.allowed_globals, private.user_allowed_globals)
def test_the_allow_lists_are_by_dotted_name(allow):
    assert private.allowed_globals()["torch.Size"] is torch.Size
    assert "os.system" not in private.allowed_globals()
    allow(Marked)
    assert private.user_allowed_globals()[f"{__name__}.Marked"] is Marked


def test_the_old_tensor_classes_are_known_by_their_class():
    """Safe mode must not let a file call one with a size."""
    assert {type(each) for each in torch._tensor_classes} == {type(torch.FloatTensor)}
    assert type(torch.FloatTensor) is not type


@assumes(private.rebuild_from_type, private.rebuild_from_type_v2, private.object_state)
@pytest.mark.parametrize("rebuild", [private.rebuild_from_type, private.rebuild_from_type_v2])
def test_a_subclass_is_rebuilt_by_calling_the_first_argument(rebuild):
    marked = torch.ones(2).as_subclass(Marked)
    marked.note = "kept"
    got = rebuild(torch.zeros, Marked, (3,), private.object_state(marked))
    assert (type(got), got.tolist(), got.note) == (Marked, [0, 0, 0], "kept")
    assert not private.object_state(torch.ones(2))


@assumes(private.rebuild_wrapper_subclass)
def test_a_wrapper_is_rebuilt_from_its_description():
    description = torch.int16, (2, 3), (1, 2), 0, torch.strided, torch.device("cpu"), False
    got = private.rebuild_wrapper_subclass(Wrapper, *description)
    assert (type(got), got.dtype, got.stride()) == (Wrapper, torch.int16, (1, 2))


@assumes(private.rebuild_tensor_v2, private.rebuild_tensor_v3)
def test_a_tensor_is_rebuilt_from_storage_offset_shape_and_strides():
    arguments = typed(torch.arange(6, dtype=torch.uint8)), 1, (2,), (1,), False, {}
    assert private.rebuild_tensor_v2(*arguments).tolist() == [1, 2]
    assert private.rebuild_tensor_v3(*arguments, torch.int16).tolist() == [0x302, 0x504]


@assumes(private.rebuild_on_device, absent_before="2.6")
def test_a_cpu_tensor_is_sent_to_a_named_device():
    got = private.rebuild_on_device(torch.ones(2), torch.float16, "meta", True)
    assert (got.is_meta, got.dtype, got.requires_grad) == (True, torch.float16, True)


@assumes(private.set_tensor_metadata)
def test_metadata_marks_a_view_as_conjugate():
    tensor = torch.tensor([1j])
    private.set_tensor_metadata(tensor, {"conj": True})
    assert tensor.resolve_conj().item() == -1j


@assumes(private.rebuild_quantized)
def test_a_quantized_tensor_is_rebuilt_over_its_storage():
    storage = queries.typed_storage(
        torch.tensor([4, 6], dtype=torch.int8).untyped_storage(), torch.qint8
    )
    got = private.rebuild_quantized(
        storage, 0, (2,), (1,), (torch.per_tensor_affine, 0.5, 0), False, {}
    )
    assert got.dequantize().tolist() == [2, 3]


@assumes(private.nested_from_buffer)
def test_a_nested_tensor_takes_sizes_strides_and_offsets():
    parts = torch.tensor([[1], [3]]), torch.tensor([[1], [1]]), torch.tensor([0, 1])
    nested = private.nested_from_buffer(torch.arange(4.0), *parts)
    assert [each.tolist() for each in nested.unbind()] == [[0], [1, 2, 3]]


@assumes(private.validate_sparse_coo, private.sparse_indices, private.sparse_values)
def test_an_index_out_of_range_is_found_in_an_uncoalesced_tensor():
    sparse = torch.sparse_coo_tensor([[3, 3]], [1.0, 2.0], (4,), check_invariants=True)
    parts = private.sparse_indices(sparse), private.sparse_values(sparse)
    private.validate_sparse_coo(*parts, (4,))
    with pytest.raises(RuntimeError, match="size"):
        private.validate_sparse_coo(*parts, (3,))


@assumes(
    private.storage_context,
    private.compilation_unit,
    private.archive_reader,
    private.import_from_package,
    private.wrap_cpp_module,
)
def test_a_packaged_script_is_imported_over_storages_that_it_is_given():
    linear, saved, package = nn.Linear(1, 1, bias=False), io.BytesIO(), io.BytesIO()
    torch.jit._serialization.save(script(linear), saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(package, "w") as skeleton:
        for path in source.namelist():
            name = path.partition("/")[2]
            folder = ".data/ts_code/" + "0/" * (not name.startswith("code/"))
            if not name.startswith("data/"):
                is_moved = name.endswith(".pkl") or name.startswith("code/")
                skeleton.writestr(f"a/{folder * is_moved}{name}", source.read(path))
    package.seek(0)
    weight, context = torch.tensor([7.0]), private.storage_context()
    context.add_storage("0", weight)
    unit, reader = private.compilation_unit(), private.archive_reader(package)
    root = private.import_from_package(unit, reader, context, torch.device("cpu"), "0")
    module = private.wrap_cpp_module(root)
    assert module.weight.data_ptr() == weight.data_ptr()
    assert module(torch.ones(1)).item() == 7


@assumes(
    private.cpp_module,
    private.concrete_module_type,
    private.script_type,
    private.script_method_names,
    private.script_method,
)
def test_a_compiled_module_lists_its_parts():
    module = script(Scaled())
    compiled = private.cpp_module.of(module)
    assert "scale" in queries.script_attributes(compiled)
    assert queries.script_submodules(compiled) == ["inner"]
    assert private.script_method_names(compiled) == ["forward"]
    assert "aten::mul" in str(private.script_method(compiled, "forward").graph)
    compiled.setattr("scale", torch.tensor(0.0))
    assert module(torch.ones(2)).tolist() == [0, 0]


@assumes(private.parameters, private.buffers, private.submodules, private.unsaved_buffers)
def test_a_module_keeps_its_parts_in_dicts_among_its_attributes():
    module = Scaled()
    module.register_buffer("passing", torch.ones(1), persistent=False)
    assert list(private.parameters.of(module.inner)) == ["weight", "bias"]
    assert list(private.buffers.of(module)) == ["scale", "passing"]
    assert vars(module)[private.submodules.attribute] == {"inner": module.inner}
    assert private.unsaved_buffers.of(module) == {"passing"}


@assumes(private.apply)
def test_apply_visits_parameters_and_buffers_and_keeps_what_is_returned():
    module, seen = Scaled(), []
    weight = module.inner.weight
    private.apply.of(module)(lambda tensor: seen.append(tensor) or tensor)
    assert len(seen) == 3
    assert module.inner.weight is weight is seen[0]


@assumes(private.swap_tensor_impl, private.backward_hooks, private.post_accumulate_hooks)
def test_a_swap_keeps_the_object_and_its_hooks_work_once_set_again():
    parameter, calls = nn.Parameter(torch.ones(2, device="meta")), []
    parameter.register_hook(lambda _: calls.append("backward"))
    parameter.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    data = torch.ones(3, requires_grad=True)
    private.swap_tensor_impl(parameter, data)
    assert (type(parameter), parameter.shape, data.is_meta) == (nn.Parameter, (3,), True)
    for name in (private.backward_hooks, private.post_accumulate_hooks):
        name.set(parameter, name.of(parameter))
    parameter.sum().backward()
    assert calls == ["backward", "accumulated"]


@assumes(private.can_assign_data)
def test_data_can_be_assigned_only_between_like_tensors():
    assert private.can_assign_data(torch.ones(1), torch.ones(2, dtype=torch.int8))
    assert not private.can_assign_data(torch.ones(1), torch.ones(1).to_sparse())


@assumes(private.view_base, private.tensor_use_count)
def test_views_and_graphs_hold_their_tensors():
    tensor = torch.ones(2, requires_grad=True)
    assert (private.view_base.of(tensor), private.tensor_use_count(tensor)) == (None, 1)
    view = tensor[1:]
    assert private.view_base.of(view) is tensor
    assert private.tensor_use_count(tensor) > 1


@assumes(private.init_flat_weights)
def test_an_rnn_takes_up_its_weights_again():
    rnn = nn.RNN(1, 1)
    weight = private.parameters.of(rnn)["weight_ih_l0"] = nn.Parameter(torch.ones(1, 1))
    private.init_flat_weights.of(rnn)()
    assert rnn._flat_weights[0] is weight


@assumes(private.norm_base, private.incompatible_keys)
def test_load_state_dict_excuses_a_norms_counter_and_returns_that_tuple():
    norm = nn.BatchNorm1d(1)
    assert isinstance(norm, private.norm_base.get())
    assert isinstance(nn.InstanceNorm1d(1), private.norm_base.get())
    state = {name: torch.ones(1) for name in ("weight", "running_mean", "running_var", "extra")}
    result = norm.load_state_dict(state, strict=False)
    assert type(result) is private.incompatible_keys.get()
    assert result == private.incompatible_keys(["bias"], ["extra"])


@assumes(
    private.load_from_state_dict,
    private.load_pre_hooks,
    private.load_post_hooks,
    private.state_dict_metadata,
)
def test_a_load_asks_each_module_with_its_hooks_and_its_metadata():
    module, calls = nn.Sequential(nn.Linear(1, 1)), []
    layer, state = module[0], module.state_dict()
    assert not private.load_pre_hooks.of(layer)
    layer._register_load_state_dict_pre_hook(lambda _, __, notes, *___: calls.append(notes))
    layer.register_load_state_dict_post_hook(lambda *_: None)
    assert len(private.load_pre_hooks.of(layer)) == len(private.load_post_hooks.of(layer)) == 1
    private.state_dict_metadata.set(state, {"0": {"version": 7}})
    module.load_state_dict(state)
    private.load_from_state_dict.set(layer, lambda *_: calls.append("own"))
    module.load_state_dict(state)
    assert calls == [{"version": 7}, "own"]


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield torch.distributed.group.WORLD
    torch.distributed.destroy_process_group()


@assumes(private.local_tensor, private.split_tensor, private.group_store)
def test_dtensors_give_their_shards_and_groups_their_store(one_rank):
    shard, local = private.split_tensor.owner(0), torch.arange(5.0)
    pieces, _ = private.split_tensor.of(shard)(local, 2, with_padding=False)
    assert [piece.tolist() for piece in pieces] == [[0, 1, 2], [3, 4]]
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
    whole = private.local_tensor.owner.from_local(local, mesh, [shard])
    assert queries.is_dtensor(whole)
    assert private.local_tensor.of(whole).data_ptr() == local.data_ptr()
    assert [private.group_store(one_rank).add("count", 2) for _ in range(2)] == [2, 4]


@assumes(private.device_constructors)
def test_the_factories_are_listed_once_and_for_all():
    assert {torch.empty, torch.arange, torch.tensor} <= private.device_constructors()
    assert private.device_constructors() is private.device_constructors()


@assumes(private.find_builtin, private.builtin_table)
def test_torchscript_knows_an_operator_by_the_id_of_its_function():
    assert private.find_builtin(torch.empty) == "aten::empty"
    assert private.builtin_table()[id(torch.empty)] == "aten::empty"
    assert private.find_builtin(copy.copy) is None


@assumes(private.script_load)
def test_jit_load_is_a_python_function_with_these_arguments():
    load = inspect.unwrap(private.script_load.get())
    assert list(inspect.signature(load).parameters) == [
        "f",
        "map_location",
        "_extra_files",
        "_restore_shapes",
    ]
    assert load.__closure__ is None  # Or it could not be given other code.
    assert inspect.unwrap(getattr(torch.jit, "load", load)) is load


@assumes(private.parse_to)
def test_the_arguments_of_to_come_as_device_dtype_blocking_and_format():
    assert private.parse_to("meta", torch.int8, True) == (
        torch.device("meta"),
        torch.int8,
        True,
        None,
    )
    assert private.parse_to(memory_format=torch.channels_last)[::3] == (None, torch.channels_last)


@assumes(private.is_functorch_wrapper, private.is_functional_wrapper)
def test_the_wrappers_of_transforms_are_told_from_tensors():
    seen = []
    torch.vmap(lambda row: seen.append(private.is_functorch_wrapper(row)) or row)(torch.ones(2))
    assert seen == [True]
    assert private.is_functional_wrapper(torch._to_functional_tensor(torch.ones(1)))
    assert not private.is_functorch_wrapper(torch.ones(1))
    assert not private.is_functional_wrapper(torch.ones(1))


@assumes(private.call_impl)
def test_every_call_of_a_module_passes_through_it(monkeypatch):
    monkeypatch.setattr(
        nn.Module, private.call_impl.attribute, lambda _, *args, **more: (args, more)
    )
    assert nn.Identity()(1, key=2) == ((1,), {"key": 2})


@assumes(private.tree_leaves, private.tree_map_only)
def test_nested_arguments_are_walked():
    tree = (1, "a"), {"key": [2]}
    assert private.tree_leaves(tree) == [1, "a", 2]
    assert private.tree_map_only(int, lambda n: -n, tree) == ((-1, "a"), {"key": [-2]})


@assumes(private.has_storage)
def test_a_device_says_whether_it_has_storage(kind, device):
    assert private.has_storage(torch.empty(1, device=device)) == kind.has_storage


@assumes(private.trace_graph)
@pytest.mark.skipif(not private.trace_graph.find(), reason="this torch exports without tracing")
def test_a_trace_takes_the_model_first_and_runs_its_hooks():
    model, tracing = nn.Linear(1, 1), []
    model.register_forward_pre_hook(lambda *_: tracing.append(torch.jit.is_tracing()))
    private.trace_graph(model, torch.ones(1))
    assert tracing == [True]


@assumes(private.is_in_bad_fork, private.cuda_index, private.cuda_memory_index)
def test_cuda_functions_number_their_gpu_through_one_helper():
    assert private.is_in_bad_fork() is False
    for name, user in (
        (private.cuda_index, "set_device"),
        (private.cuda_memory_index, "mem_get_info"),
    ):
        assert name("cuda:1") == 1
        assert name.attribute in inspect.getsource(getattr(name.owner, user))


@assumes(private.accelerator_index, private.accelerator_memory_index, absent_before="2.9")
def test_so_do_the_accelerators():
    for name, user in (
        (private.accelerator_index, "set_device_index"),
        (private.accelerator_memory_index, "memory_stats"),
    ):
        assert name(1) == 1
        assert name.attribute in inspect.getsource(getattr(name.owner, user))


@assumes(private.parallel_device_type)
def test_data_parallel_with_no_type_of_device_just_calls_its_module(monkeypatch):
    name, asked = private.parallel_device_type, []
    monkeypatch.setattr(name.owner, name.attribute, lambda: asked.append(True))
    parallel = nn.DataParallel(nn.Identity())
    assert (asked, parallel.device_ids, parallel(5)) == ([True], [], 5)


@assumes(private.inference_context)
def test_inference_mode_ends_the_context_that_it_finds_there():
    mode, context = torch.inference_mode(), torch.no_grad()
    private.inference_context.set(mode, context)
    context.__enter__()
    mode.__exit__(None, None, None)
    assert torch.is_grad_enabled()


def test_the_default_of_weights_only_is_known():
    saved = io.BytesIO()
    torch.save(range(1), saved)
    saved.seek(0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            is_refused = torch.load(saved) != range(1)
    except pickle.UnpicklingError:
        is_refused = True
    assert queries.is_safe_by_default() == is_refused


@assumes(private.version)
def test_a_write_to_a_meta_tensor_is_counted():
    tensor = torch.empty(2, device="meta")
    before = private.version.of(tensor)
    tensor.copy_(torch.ones(2))
    assert private.version.of(tensor) > before


@assumes(private.make_wrapper, private.is_parameter)
def test_a_wrapper_has_any_geometry_and_can_pass_for_a_parameter():
    wrapper = private.make_wrapper(Wrapper, (2, 3), (1, 4), 5, dtype=torch.half, device="cpu")
    assert (wrapper.shape, wrapper.stride(), wrapper.storage_offset()) == ((2, 3), (1, 4), 5)
    assert not isinstance(wrapper, nn.Parameter)
    private.is_parameter.set(wrapper, True)
    assert isinstance(wrapper, nn.Parameter)


@assumes(private.operator_schema, private.copy_operator)
def test_schemas_tell_writes_from_views_and_copies():
    def first_alias(operator):
        return private.operator_schema.of(operator).arguments[0].alias_info

    assert first_alias(torch.ops.aten.add_.Tensor).is_write
    assert not first_alias(torch.ops.aten.t.default).is_write
    assert first_alias(private.copy_operator.get().default) is None
    assert private.copy_operator(torch.ones(1), dtype=torch.half).dtype == torch.half


@assumes(private.save_to_state_dict)
def test_each_module_adds_its_own_tensors_to_a_state_dict():
    class Spy(nn.Linear):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            self.seen = list(destination), prefix, keep_vars

    model = nn.Sequential(Spy(1, 1))
    model.state_dict()
    assert model[0].seen == (["0.weight", "0.bias"], "0.", False)
