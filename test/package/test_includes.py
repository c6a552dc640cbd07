"""Each C++ file includes what it uses, since torch's headers drop their own includes over time."""

import re

import pytest

from tools import toolchain

# What each header is included for. Those of ATen's functions are found by their names.
DECLARES = {
    "ATen/EmptyTensor.h": r"at::detail::\w+",
    "ATen/ExpandUtils.h": "at::(infer_size_symdimvector|is_expandable_to)",
    "ATen/Parallel.h": "at::(get_num_threads|parallel_for)",
    "ATen/SavedTensorHooks.h": "at::SavedTensorDefaultHooks",
    "ATen/TensorSubclassLikeUtils.h": r"at::\w+TensorSubclassLike",
    "ATen/ThreadLocalPythonObjects.h": "at::impl::ThreadLocalPythonObjects",
    "ATen/core/LegacyTypeDispatch.h": r"at::AutoDispatchBelow\w+",
    "ATen/core/List.h": "c10::List",
    "ATen/core/Tensor.h": "at::Tensor",
    "ATen/core/boxing/OperatorKernel.h": "c10::OperatorKernel",
    "ATen/core/dispatch/Dispatcher.h": "c10::(Dispatcher|OperatorHandle)",
    "ATen/core/enum_tag.h": "at::Tag",
    "ATen/core/function_schema.h": "c10::(Argument|FunctionSchema)",
    "ATen/core/ivalue.h": "c10::IValue",
    "ATen/core/jit_type.h": r"(at|c10)::(TensorType|Type(Ptr|Kind)|typeKind\w+|getTypePtrCopy)",
    "ATen/core/operator_name.h": "c10::OperatorName",
    "ATen/core/stack.h": "torch::jit::(drop|last|peek)",
    "ATen/record_function.h": "RECORD_FUNCTION",
    "c10/core/Device.h": "at::(Device|kCPU)",
    "c10/core/DeviceGuard.h": "c10::OptionalDeviceGuard",
    "c10/core/DispatchKeySet.h": r"c10::(DispatchKey(Set)?|BackendComponent|\w+_keyset\w*)",
    "c10/core/GradMode.h": "(at|c10)::GradMode",
    "c10/core/InferenceMode.h": "c10::InferenceMode",
    "c10/core/Layout.h": "at::kStrided",
    "c10/core/MemoryFormat.h": "at::MemoryFormat",
    "c10/core/SafePyObject.h": "c10::SafePyObject",
    "c10/core/Scalar.h": "at::Scalar",
    "c10/core/ScalarType.h": r"at::(ScalarType|k(?!CPU|Strided)[A-Z]\w+)|AT_FORALL_\w+"
    r"|c10::(NumScalarTypes|elementSize|is\w+Type|promoteTypes|toRealValueType)",
    "c10/core/SymBool.h": "TORCH_(GUARD_OR_FALSE|SYM_CHECK)",
    "c10/core/SymInt.h": "c10::SymInt",
    "c10/core/SymIntArrayRef.h": r"c10::(SymIntArrayRef|asIntArrayRef\w+)",
    "c10/core/TensorOptions.h": "at::(TensorOptions|dtype)",
    "c10/core/impl/LocalDispatchKeySet.h": "c10::impl::ExcludeDispatchKeyGuard",
    "c10/util/ArrayRef.h": "c10::(Int)?ArrayRef",
    "c10/util/DimVector.h": "c10::(Sym)?DimVector",
    "c10/util/Exception.h": r"c10::Error|TORCH_(CHECK\w*|WARN)",
    "c10/util/FunctionRef.h": "c10::function_ref",
    "c10/util/ScopeExit.h": "c10::make_scope_exit",
    "c10/util/SmallVector.h": "c10::SmallVector",
    "c10/util/StringUtil.h": "c10::str",
    "c10/util/accumulate.h": "c10::multiply_integers",
    "c10/util/intrusive_ptr.h": "c10::(intrusive_ptr|make_intrusive)",
    "torch/csrc/jit/frontend/function_schema_parser.h": "torch::jit::parseName",
    "torch/library.h": "torch::(CppFunction|Library)|TORCH_LIBRARY",
    "algorithm": r"std::(\w+_of|clamp|count|equal|find_if|for_each|max|min)",
    "array": "std::array",
    "cstdlib": "std::abort",
    "cstring": "std::memcpy",
    "exception": r"std::\w*exception\w*",
    "functional": "std::function",
    "initializer_list": "std::initializer_list",
    "iterator": "std::(back_inserter|begin|end|size)",
    "map": "std::map",
    "memory": "std::(make_shared|make_unique|shared_ptr)",
    "mutex": "std::(mutex|scoped_lock)",
    "optional": "std::optional",
    "ostream": "std::ostream",
    "string": "std::string",
    "string_view": "std::string_view",
    "tuple": "std::(get|ignore|tie|tuple)",
    "type_traits": "std::(conditional_t|decay_t|is_same_v)",
    "utility": r"std::(as_const|exchange|\w*index_sequence|move|pair|swap)",
    "vector": "std::vector",
}
NAME = r"\b(?:at|c10|std|torch)::(?:(?:detail|impl|jit)::)?\w+|\b(?:AT_FORALL|RECORD|TORCH)_[A-Z_]+"
NAMESPACES = {"torch::autograd", "torch::dynamo"}
FILES = [x for x in toolchain.shim_sources() if x.name not in ("torchmask.h", "host.h")]


def header_of(name):
    found = [header for header, names in DECLARES.items() if re.fullmatch(names, name)]
    if not found and re.fullmatch("at::[a-z_]+", name):
        return f"ATen/ops/{name.removeprefix('at::').removesuffix('_symint')}.h"
    assert found, f"add the header of {name} to DECLARES"
    return found[0]


def missing_includes(path):
    """A source may rely on its own header, and on no other."""
    texts = [each.read_text() for each in {path, path.with_suffix(".h")} if each.exists()]
    included = set(re.findall("#include <(.+)>", "".join(texts)))
    used = set(re.findall(NAME, re.sub("//.*", "", path.read_text()))) - NAMESPACES
    return set(map(header_of, used)) - included


@pytest.mark.parametrize("path", FILES, ids=str)
def test_it_includes_what_it_uses(path):
    assert missing_includes(toolchain.ROOT / path) == set()


def test_a_missing_include_is_found(tmp_path):
    (path := tmp_path / "guard.cpp").write_text("at::AutoDispatchBelowADInplaceOrView guard;")
    assert missing_includes(path) == {"ATen/core/LegacyTypeDispatch.h"}
