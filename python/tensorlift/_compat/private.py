"""Every private name of torch that the package uses, by the feature that needs it.

python/tests/compat tests what is assumed of each, and what stops when it is missing.
"""

from .lookup import Name

# Loads do without these, by a default or by a slower way.
_FEATURE = "tell whether a torch mode is active"
function_mode_count = Name("torch._C._len_torch_function_stack", _FEATURE)
dispatch_mode_count = Name("torch._C._len_torch_dispatch_stack", _FEATURE)
privateuse1_name = Name("torch._C._get_privateuse1_backend_name", "list a renamed back end")
detect_fake_mode = Name("torch._guards.detect_fake_mode", "see `FakeTensorMode`")
package_registry = Name("torch.serialization._package_registry", "see registered deserializers")

# Not in every release.
empty_host_cache = Name("torch._C._host_emptyCache", "give pinned memory back")
swap_storage_memory = Name("torch.UntypedStorage._swap_data_ptr_", "resize a storage in a file")
storage_use_count = Name("torch._C._storage_Use_Count", "count the users of a storage")
serialization_state = Name("torch.serialization._serialization_tls", "see `skip_data`")
rebuild_on_device = Name("torch._utils._rebuild_device_tensor_from_cpu_tensor", "save a device")
trace_graph = Name("torch.jit._get_trace_graph", "trace on a device without storage")

_FEATURE = "read or write storages"
storage_id = Name("torch.UntypedStorage._cdata", _FEATURE)
untyped_storage = Name("torch.TypedStorage._untyped_storage", _FEATURE)

_FEATURE = "tell which classes safe mode allows"
allowed_globals = Name("torch._weights_only_unpickler._get_allowed_globals", _FEATURE)
user_allowed_globals = Name("torch._weights_only_unpickler._get_user_allowed_globals", _FEATURE)

_FEATURE = "load or save a tensor subclass"
rebuild_from_type = Name("torch._tensor._rebuild_from_type", _FEATURE)
rebuild_from_type_v2 = Name("torch._tensor._rebuild_from_type_v2", _FEATURE)
rebuild_wrapper_subclass = Name("torch._utils._rebuild_wrapper_subclass", _FEATURE)

set_tensor_metadata = Name("torch._utils.set_tensor_metadata", "load a conjugate or negative view")
rebuild_quantized = Name("torch._utils._rebuild_qtensor", "load a quantized tensor")
nested_from_buffer = Name("torch._nested_view_from_buffer", "load a nested tensor")

_FEATURE = "check a sparse tensor of torch's old classes"
validate_sparse_coo = Name("torch._validate_sparse_coo_tensor_args", _FEATURE)
sparse_indices = Name("torch.Tensor._indices", _FEATURE)
sparse_values = Name("torch.Tensor._values", _FEATURE)

_FEATURE = "save from a device without storage"
rebuild_tensor_v2 = Name("torch._utils._rebuild_tensor_v2", _FEATURE)
rebuild_tensor_v3 = Name("torch._utils._rebuild_tensor_v3", _FEATURE)
object_state = Name("torch._utils._get_obj_state", _FEATURE)

_FEATURE = "load TorchScript"
storage_context = Name("torch._C.DeserializationStorageContext", _FEATURE)
compilation_unit = Name("torch._C.CompilationUnit", _FEATURE)
archive_reader = Name("torch._C.PyTorchFileReader", _FEATURE)
import_from_package = Name("torch._C._import_ir_module_from_package", _FEATURE)
wrap_cpp_module = Name("torch.jit._recursive.wrap_cpp_module", _FEATURE)

_FEATURE = "find or move the tensors of a ScriptModule"
cpp_module = Name("torch.jit.ScriptModule._c", _FEATURE)
concrete_module_type = Name("torch._C.ConcreteModuleType", _FEATURE)
script_type = Name("torch.ScriptModule._type", _FEATURE)
script_method_names = Name("torch.ScriptModule._method_names", _FEATURE)
script_method = Name("torch.ScriptModule._get_method", _FEATURE)
tensor_id = Name("torch.Tensor._cdata", _FEATURE)

_FEATURE = "find a module's tensors"
parameters = Name("torch.nn.Module._parameters", _FEATURE)
buffers = Name("torch.nn.Module._buffers", _FEATURE)
submodules = Name("torch.nn.Module._modules", _FEATURE)
unsaved_buffers = Name("torch.nn.Module._non_persistent_buffers_set", _FEATURE)

_FEATURE = "give a module's tensors new data"
apply = Name("torch.nn.Module._apply", _FEATURE)
swap_tensor_impl = Name("torch._C._swap_tensor_impl", _FEATURE)
can_assign_data = Name("torch._has_compatible_shallow_copy_type", _FEATURE)
view_base = Name("torch.Tensor._base", _FEATURE)
tensor_use_count = Name("torch.Tensor._use_count", _FEATURE)
backward_hooks = Name("torch.Tensor._backward_hooks", _FEATURE)
post_accumulate_hooks = Name("torch.Tensor._post_accumulate_grad_hooks", _FEATURE)

init_flat_weights = Name("torch.nn.RNNBase._init_flat_weights", "pack an RNN's weights for cuDNN")

_FEATURE = "load into a module"
norm_base = Name("torch.nn.modules.batchnorm._NormBase", _FEATURE)
incompatible_keys = Name("torch.nn.modules.module._IncompatibleKeys", _FEATURE)
load_from_state_dict = Name("torch.nn.Module._load_from_state_dict", _FEATURE)
load_pre_hooks = Name("torch.nn.Module._load_state_dict_pre_hooks", _FEATURE)
load_post_hooks = Name("torch.nn.Module._load_state_dict_post_hooks", _FEATURE)
state_dict_metadata = Name("collections.OrderedDict._metadata", _FEATURE)

_FEATURE = "load into DTensors"
local_tensor = Name("torch.distributed._tensor.DTensor._local_tensor", _FEATURE)
split_tensor = Name("torch.distributed._tensor.Shard._split_tensor", _FEATURE)
group_store = Name("torch.distributed.distributed_c10d._get_process_group_store", _FEATURE)

_FEATURE = "patch the functions that take a device"
device_constructors = Name("torch.utils._device._device_constructors", _FEATURE)

_FEATURE = "keep the patched functions scriptable"
find_builtin = Name("torch.jit._builtins._find_builtin", _FEATURE)
builtin_table = Name("torch.jit._builtins._get_builtin_table", _FEATURE)

script_load = Name("torch.jit._serialization.load", "patch torch.jit.load")
open_archive_writer = Name("torch.serialization._open_zipfile_writer", "patch torch.save")
parse_to = Name("torch._C._nn._parse_to", "patch `to`")

_FEATURE = "keep a model's weights in files on their way to a device"
is_functorch_wrapper = Name("torch._C._functorch.is_functorch_wrapped_tensor", _FEATURE)
is_functional_wrapper = Name("torch._is_functional_tensor", _FEATURE)

storage_from_weak = Name("torch.UntypedStorage._new_with_weak_ptr", "tell who keeps a storage")

_FEATURE = "move a model's inputs to its device"
call_impl = Name("torch.nn.Module._call_impl", _FEATURE)
tree_leaves = Name("torch.utils._pytree.tree_leaves", _FEATURE)
tree_map_only = Name("torch.utils._pytree.tree_map_only", _FEATURE)

_FEATURE = "trace on a device without storage"
has_storage = Name("torch._C._has_storage", _FEATURE)

save_to_state_dict = Name(
    "torch.nn.Module._save_to_state_dict", "tell tied weights on a device without storage"
)

_FEATURE = "make the chosen GPU the current one"
is_in_bad_fork = Name("torch.cuda._is_in_bad_fork", _FEATURE)
cuda_index = Name("torch.cuda._get_device_index", _FEATURE)
cuda_memory_index = Name("torch.cuda.memory._get_device_index", _FEATURE)
accelerator_index = Name("torch.accelerator._get_device_index", _FEATURE)
accelerator_memory_index = Name("torch.accelerator.memory._get_device_index", _FEATURE)

parallel_device_type = Name(
    "torch.nn.parallel.data_parallel._get_available_device_type",
    "make DataParallel run on a device other than CUDA",
)
inference_context = Name(
    "torch.inference_mode._inference_mode_context", "replace inference_mode on DirectML"
)

_FEATURE = "guard an offloaded module"
forward_pre_hooks = Name("torch.nn.Module._forward_pre_hooks", _FEATURE)
version = Name("torch.Tensor._version", _FEATURE)

_FEATURE = "stream weights"
make_wrapper = Name("torch.Tensor._make_wrapper_subclass", _FEATURE)
operator_schema = Name("torch._ops.OpOverload._schema", _FEATURE)
copy_operator = Name("torch:ops.aten._to_copy", _FEATURE)
is_parameter = Name("torch.Tensor._is_param", _FEATURE)
