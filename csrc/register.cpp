// The schemas, and the CPU, CUDA and Meta registrations.
//
// Exported programs store these names and schemas, those that start with an underscore too. Add to
// them, but never change one.
#include "autograd.h"
#include "shim/kernels.h"

#include <c10/util/CallOnce.h>

namespace torchmask {
namespace {

using c10::DispatchKey;
using torch::jit::Stack;

template <typename Functor, typename... Args> torch::CppFunction boxed(Args &&...args) {
  return torch::CppFunction::makeFromBoxedFunctor(
      std::make_unique<Functor>(std::forward<Args>(args)...));
}

class RunKernel final : public c10::OperatorKernel {
public:
  explicit RunKernel(Kernel kernel) : kernel_(kernel) {}

  void operator()(const c10::OperatorHandle &op, c10::DispatchKeySet /*keys*/, Stack *stack) const {
    const size_t arguments = op.schema().arguments().size();
    const size_t returns = op.schema().returns().size();
    Call call(op, torch::jit::last(*stack, arguments));
    Result result = kernel_(call);
    torch::jit::drop(*stack, arguments);
    if (returns > 0) {
      stack->emplace_back(std::move(result.value));
    }
    if (returns > 1) {
      stack->emplace_back(std::move(result.count));
    }
  }

private:
  Kernel kernel_;
};

// An operator that may not be registered yet.
class Target {
public:
  explicit Target(const std::string &name) : name_("torchmask::" + name) {}

  void call(Stack *stack) {
    c10::call_once(found_, [&] {
      handle_ = c10::Dispatcher::singleton().findSchema(torch::jit::parseName(name_));
    });
    handle_.value().callBoxed(stack); // NOLINT(bugprone-unchecked-optional-access)
  }

private:
  std::string name_;
  c10::once_flag found_;
  std::optional<c10::OperatorHandle> handle_;
};

// The compiler can only functionalize an operator that returns nothing, so the public in-place
// form wraps one that does.
class ReturnSelf final : public c10::OperatorKernel {
public:
  explicit ReturnSelf(const std::string &writer) : writer_(writer) {}

  void operator()(const c10::OperatorHandle &op, c10::DispatchKeySet /*keys*/, Stack *stack) {
    IValue self = torch::jit::peek(*stack, 0, op.schema().arguments().size());
    writer_.call(stack);
    stack->push_back(std::move(self));
  }

private:
  Target writer_;
};

// Only a call without a size has a shape that depends on data, so only it carries those tags.
class RouteBySize final : public c10::OperatorKernel {
public:
  explicit RouteBySize(const std::string &name)
      : sized_("_" + name), dynamic_("_" + name + "_dynamic") {}

  void operator()(const c10::OperatorHandle &op, c10::DispatchKeySet /*keys*/, Stack *stack) {
    const auto size = static_cast<size_t>(op.schema().argumentIndexWithName("size").value_or(0));
    const bool sized = !torch::jit::peek(*stack, size, op.schema().arguments().size()).isNone();
    (sized ? sized_ : dynamic_).call(stack);
  }

private:
  Target sized_, dynamic_;
};

struct Operator {
  std::string name;
  std::string overload; // with its dot
  std::string arguments;
  Kernel kernel;
  const Derivative *derivative = nullptr;
};

class Definer {
public:
  explicit Definer(torch::Library &library) : library_(library) {}

  void functional(const Operator &op, const std::string &returns = "Tensor") {
    define(op, returns, {at::Tag::pt2_compliant_tag});
    library_.impl((op.name + op.overload).c_str(), DispatchKey::Meta, boxed<RunKernel>(op.kernel));
  }

  // The size of the result depends on data. Its Meta kernel is in torchmask/_fake.py.
  void dynamic(const Operator &op, const std::string &returns = "Tensor") {
    define(op, returns,
           {at::Tag::pt2_compliant_tag, at::Tag::dynamic_output_shape, at::Tag::cudagraph_unsafe});
  }

  void in_place(Operator op) {
    op.arguments.insert(std::string_view("Tensor").size(), "(a!)");
    op.name += '_';
    const std::string writer = "_" + op.name + op.overload;
    composite(op, "Tensor(a!)", boxed<ReturnSelf>(writer));
    op.name = "_" + op.name;
    functional(op, "()");
    library_.impl(writer.c_str(), DispatchKey::ADInplaceOrView, version_bump_kernel());
    for (const DispatchKey key : {DispatchKey::Conjugate, DispatchKey::Negative}) {
      library_.impl(writer.c_str(), key, torch::CppFunction::makeFallthrough());
    }
  }

  void functional_and_in_place(const Operator &op) {
    functional(op);
    in_place(op);
  }

  void optionally_sized(Operator op) {
    const std::string returns = "(Tensor, Tensor)";
    composite(op, returns, boxed<RouteBySize>(op.name));
    op.name = "_" + op.name;
    functional(op, returns);
    op.name += "_dynamic";
    dynamic(op, returns);
  }

private:
  static std::string schema(const Operator &op, const std::string &returns) {
    return op.name + op.overload + "(" + op.arguments + ") -> " + returns;
  }

  void composite(const Operator &op, const std::string &returns, torch::CppFunction kernel) {
    library_.def(schema(op, returns).c_str(), {at::Tag::pt2_compliant_tag});
    library_.impl((op.name + op.overload).c_str(), DispatchKey::CompositeImplicitAutograd,
                  std::move(kernel));
  }

  void define(const Operator &op, const std::string &returns, const std::vector<at::Tag> &tags) {
    const std::string overload = op.name + op.overload;
    library_.def(schema(op, returns).c_str(), tags);
    library_.impl(overload.c_str(), DispatchKey::Autograd, autograd_kernel(op.derivative));
    // The keys after the first two are there for the kernel to refuse them clearly.
    for (const DispatchKey key :
         {DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::SparseCPU, DispatchKey::SparseCUDA,
          DispatchKey::SparseCsrCPU, DispatchKey::SparseCsrCUDA, DispatchKey::QuantizedCPU,
          DispatchKey::QuantizedCUDA, DispatchKey::NestedTensorCPU, DispatchKey::NestedTensorCUDA,
          DispatchKey::MkldnnCPU}) {
      library_.impl(overload.c_str(), key, boxed<RunKernel>(op.kernel));
    }
  }

  torch::Library &library_;
};

template <tm_reduce_op Op> Result masked_reduce(Call &call) {
  return kernels::masked_reduce(call, Op);
}

template <tm_reduce_op Op, bool NeedsElements = false> Result bool_reduce(Call &call) {
  return kernels::bool_reduce(call, Op, NeedsElements);
}

void define_selections(Definer &define) {
  define.dynamic({"masked_select", "", "Tensor self, Tensor mask", kernels::masked_select,
                  &derivatives::masked_select});
  define.functional_and_in_place({"masked_scatter", "", "Tensor self, Tensor mask, Tensor source",
                                  kernels::masked_scatter, &derivatives::masked_scatter});
  define.optionally_sized(
      {"pack", "",
       R"(Tensor self, Tensor mask, SymInt? size=None, *, Scalar fill=0, str check="at_most")",
       kernels::pack, &derivatives::pack});
  define.functional_and_in_place(
      {"unpack", "",
       R"(Tensor self, Tensor mask, Tensor rows, *, bool accumulate=False, str check="at_most")",
       kernels::unpack, &derivatives::unpack});
  define.optionally_sized(
      {"mask_indices", "",
       R"(Tensor mask, SymInt? size=None, *, SymInt fill=-1, str check="at_most")",
       kernels::mask_indices});
}

void define_blends(Definer &define) {
  for (const auto &[overload, value] : {std::pair{"", "Scalar"}, {".Tensor", "Tensor"}}) {
    define.functional_and_in_place({"masked_fill", overload,
                                    c10::str("Tensor self, Tensor mask, ", value, " value"),
                                    kernels::masked_fill, &derivatives::masked_fill});
  }
  for (const auto &[overload, branches] : {std::pair{"", "Tensor self, Tensor other"},
                                           {".ScalarOther", "Tensor self, Scalar other"},
                                           {".ScalarSelf", "Scalar self, Tensor other"},
                                           {".Scalar", "Scalar self, Scalar other"}}) {
    define.functional({"where", overload, c10::str("Tensor condition, ", branches), kernels::where,
                       &derivatives::where});
  }
  define.functional({"bool_add", "", "Tensor self, Tensor other", kernels::bool_add});
  define.functional({"bool_mul", "", "Tensor self, Tensor other", kernels::bool_mul});
  define.functional({"bool_not", "", "Tensor self", kernels::bool_not});
}

void define_normalize(Definer &define) {
  // Overloads are tried in order, and a tensor would pass for a list, so lists come last.
  for (const auto &[overload, statistics] : {std::pair{".Tensor", "Tensor mean, Tensor std"},
                                             {".TensorMean", "Tensor mean, float[] std"},
                                             {".TensorStd", "float[] mean, Tensor std"},
                                             {"", "float[] mean, float[] std"}}) {
    Operator op{"normalize", overload,
                c10::str("Tensor tensor, ", statistics, ", *, float scale=1.0"), kernels::normalize,
                &derivatives::normalize};
    define.in_place(op);
    op.arguments += ", ScalarType? dtype=None, MemoryFormat? memory_format=None";
    define.functional(op);
  }
}

void define_reductions(Definer &define) {
  const std::string dims = "int[1]? dim=None, bool keepdim=False";
  const std::string masked = "Tensor self, Tensor mask, " + dims + ", *, Scalar? empty=None";
  define.functional({"masked_sum", "", masked, masked_reduce<TM_SUM>, &derivatives::masked_sum});
  define.functional({"masked_mean", "", masked, masked_reduce<TM_MEAN>, &derivatives::masked_mean});
  define.functional(
      {"masked_amax", "", masked, masked_reduce<TM_AMAX>, &derivatives::masked_extreme});
  define.functional(
      {"masked_amin", "", masked, masked_reduce<TM_AMIN>, &derivatives::masked_extreme});
  const std::string alone = "Tensor self, " + dims;
  define.functional({"bool_sum", "", alone, bool_reduce<TM_COUNT>});
  define.functional({"bool_any", "", alone, bool_reduce<TM_ANY>});
  define.functional({"bool_all", "", alone, bool_reduce<TM_ALL>});
  define.functional({"bool_max", "", alone, bool_reduce<TM_ANY, true>});
  define.functional({"bool_min", "", alone, bool_reduce<TM_ALL, true>});
}

std::string kernel_set() {
  tm_context context{};
  const char *name = tm_cpu_kernel_set(&context);
  TORCH_CHECK(name, "torchmask: ", static_cast<const char *>(context.message));
  return name;
}

} // namespace

TORCH_LIBRARY(torchmask, library) {
  Definer define(library);
  define_selections(define);
  define_blends(define);
  define_normalize(define);
  define_reductions(define);
  library.def("_kernel_set() -> str", kernel_set);
  library.def("_warn(str message) -> ()");
}

} // namespace torchmask
