#include "kernels.h"

#include "shapes.h"

#include <ATen/ops/result_type.h>
#include <ATen/ops/scalar_tensor.h>

#include <limits>

namespace torchmask::kernels {
namespace {

tm_check parse_check(const Call &call, size_t index) {
  const std::string_view name = call[index].toStringView();
  TORCH_CHECK(name == "at_most" || name == "exact" || name == "none", call,
              R"(check must be "at_most", "exact" or "none", but is ")", name, '"');
  return name == "exact" ? TM_CHECK_EXACT : name == "none" ? TM_CHECK_NONE : TM_CHECK_AT_MOST;
}

void check_same_dtype(const Call &call, const Tensor &self, const Tensor &other, const char *name) {
  TORCH_CHECK(self.scalar_type() == other.scalar_type(), call, "self has dtype ",
              self.scalar_type(), ", but ", name, " has ", other.scalar_type());
}

const Tensor &bool_argument(const Call &call, size_t index, bool may_be_on_host = false) {
  const Tensor &tensor = call.tensor(index, may_be_on_host);
  TORCH_CHECK(tensor.scalar_type() == at::kBool, call, "expected a bool tensor, but got dtype ",
              tensor.scalar_type(), "; convert it with .bool()");
  return tensor;
}

bool is_0_dim(const Call &call, size_t index) {
  return call[index].toTensor().dim() == 0;
}

// The output of masked_fill and masked_scatter.
Tensor self_or_broadcast(const Call &call, const Tensor &self, const Tensor &mask) {
  if (call.in_place()) {
    check_broadcasts_to(call, mask, self);
    return self;
  }
  return call.allocate(broadcast(call, self.sym_sizes(), mask.sym_sizes()), self.scalar_type());
}

// The sizes of a row of `self`, after `rows`.
Sizes packed_sizes(const Call &call, const Tensor &self, const Tensor &mask, c10::SymInt rows) {
  TORCH_CHECK(mask.dim() <= self.dim() &&
                  same_sizes(mask.sym_sizes(), self.sym_sizes().slice(0, mask.dim())),
              call, "mask of shape ", mask.sym_sizes(),
              " must match the leading dimensions of self, of shape ", self.sym_sizes());
  Sizes sizes{std::move(rows)};
  sizes.append(self.sym_sizes().begin() + mask.dim(), self.sym_sizes().end());
  return sizes;
}

c10::SymInt size_argument(const Call &call, const IValue &size) {
  if (size.isNone()) {
    return 0;
  }
  c10::SymInt rows = size.toSymInt();
  TORCH_SYM_CHECK(rows.sym_ge(0), call, "size must not be negative, but is ", rows);
  return rows;
}

// Runs a compress into `sizes`, or, unless `sized`, into as many rows as the mask selects.
template <typename Run>
Result compress(Call &call, const Sizes &sizes, bool sized, at::ScalarType dtype, tm_check check,
                const Run &run) {
  Result result{{}, call.allocate({}, at::kLong)};
  if (sized) {
    result.value = call.allocate(sizes, dtype);
  }
  if (call.is_meta()) {
    return result; // the forms without a size have their Meta kernels in Python
  }
  tm_packed packed{nullptr, TM_ROWS_AS_NEEDED, result.count.mutable_data_ptr<int64_t>(), check};
  if (sized) {
    packed.data = result.value.mutable_data_ptr();
    packed.rows = result.value.size(0);
  } else {
    call.allocate_when_counted(result.value, result.count, sizes, dtype);
  }
  call.check(run(&packed));
  return result;
}

// A branch of a blend: a tensor, or a number where `tensor` is undefined.
struct Branch {
  Tensor tensor;
  Element number{};

  tm_view view(at::ScalarType dtype) {
    if (tensor.defined()) {
      return view_of(tensor);
    }
    const auto width = static_cast<int>(c10::elementSize(dtype));
    return {number.bytes.data(), nullptr, nullptr, 0, width, TM_OPAQUE, true};
  }
};

void blend(Call &call, const Tensor &out, const Tensor &mask, Branch if_set, Branch if_clear) {
  const tm_view views[] = {view_of(out), view_of(mask), if_set.view(out.scalar_type()),
                           if_clear.view(out.scalar_type())};
  call.check(tm_where(&call, &views[0], &views[1], &views[2], &views[3]));
}

// Promotion looks only at a number's kind, and a symbolic number must not be evaluated.
at::Scalar same_kind(const IValue &number) {
  const at::Scalar value = number.toScalar();
  return value.isBoolean()         ? at::Scalar(false)
         : value.isFloatingPoint() ? at::Scalar(0.0)
         : value.isComplex()       ? value
                                   : at::Scalar(0);
}

at::ScalarType promote(const IValue &a, const IValue &b) {
  if (a.isTensor() && b.isTensor()) {
    const at::ScalarType dtype = a.toTensor().scalar_type();
    return dtype == b.toTensor().scalar_type() ? dtype
                                               : at::result_type(a.toTensor(), b.toTensor());
  }
  if (!a.isTensor() && !b.isTensor()) {
    return at::result_type(same_kind(a), same_kind(b));
  }
  const Tensor &tensor = (a.isTensor() ? a : b).toTensor();
  const at::Scalar number = same_kind(a.isTensor() ? b : a);
  return tensor.is_floating_point() && !number.isComplex() ? tensor.scalar_type()
                                                           : at::result_type(tensor, number);
}

Result bool_binary(Call &call, tm_bool_op op) {
  const Tensor inputs[] = {bool_argument(call, 0, is_0_dim(call, 0)),
                           bool_argument(call, 1, is_0_dim(call, 1))};
  const Sizes sizes = broadcast(call, inputs[0].sym_sizes(), inputs[1].sym_sizes());
  const Tensor out = call.allocate(sizes, at::kBool, strides_like(sizes, inputs));
  if (!call.is_meta()) {
    const tm_view views[] = {view_of(out), view_of(inputs[0]), view_of(inputs[1])};
    call.check(tm_bool_binary(&call, &views[0], &views[1], &views[2], op));
  }
  return {out};
}

// The mean or the std of normalize, as contiguous values of the type that it computes in.
class ChannelValues {
public:
  ChannelValues(const Call &call, size_t index, const c10::SymInt &channels, at::ScalarType compute)
      : call_(call), compute_(compute) {
    const char *name = index == 1 ? "mean" : "std";
    c10::SymInt length = 0;
    if (call[index].isTensor()) {
      tensor_ = call.tensor(index, /*may_be_on_host=*/true);
      TORCH_CHECK(!tensor_.is_complex(), call, name, " must be real, but has dtype ",
                  tensor_.scalar_type());
      length = tensor_.dim() == 0 ? 1 : tensor_.sym_size(0);
      TORCH_CHECK(tensor_.dim() <= 1 || same_sizes(tensor_.sym_sizes().slice(1), {1, 1}), call,
                  name, " must have shape [C] or [C, 1, 1], but has ", tensor_.sym_sizes());
    } else {
      for (const IValue &value : call[index].toListRef()) {
        doubles_.push_back(value.toDouble());
        floats_.push_back(static_cast<float>(value.toDouble()));
      }
      length = static_cast<int64_t>(doubles_.size());
    }
    TORCH_CHECK(TORCH_GUARD_OR_FALSE(length.sym_eq(1)) || same_sizes(length, channels), call, name,
                " has ", length, " values, but the image has ", channels, " channels");
  }

  bool is_list() const { return !tensor_.defined(); }

  tm_view view() {
    const void *data = compute_ == at::kDouble ? static_cast<void *>(doubles_.data())
                                               : static_cast<void *>(floats_.data());
    length_ = static_cast<int64_t>(doubles_.size());
    if (!is_list()) {
      tensor_ = call_.apart_from_self(tensor_).to(compute_).contiguous();
      data = tensor_.const_data_ptr();
      length_ = tensor_.numel();
    }
    return {const_cast<void *>(data),
            &length_,
            &stride_,
            1,
            static_cast<int>(c10::elementSize(compute_)),
            core_dtype(compute_),
            is_list() || tensor_.is_cpu()};
  }

private:
  const Call &call_;
  at::ScalarType compute_;
  Tensor tensor_;
  c10::SmallVector<double, 4> doubles_;
  c10::SmallVector<float, 4> floats_;
  int64_t length_ = 0;
  int64_t stride_ = 1;
};

bool is_plain_float(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kDouble || dtype == at::kHalf ||
         dtype == at::kBFloat16;
}

Sizes image_strides(const Call &call, const Tensor &image, const IValue &requested) {
  const auto format = requested.toOptional<at::MemoryFormat>().value_or(at::MemoryFormat::Preserve);
  if (format == at::MemoryFormat::Preserve) {
    return strides_like(image.sym_sizes(), image);
  }
  if (format == at::MemoryFormat::Contiguous) {
    return {};
  }
  TORCH_CHECK(format == at::MemoryFormat::ChannelsLast, call,
              "memory_format must be contiguous_format, channels_last or preserve_format");
  const int64_t channel = image.dim() - 3;
  c10::DimVector order{channel, channel + 2, channel + 1};
  for (int64_t d = channel - 1; d >= 0; d--) {
    order.push_back(d);
  }
  return strides_in_order(image.sym_sizes(), order);
}

at::Scalar result_of_nothing(tm_reduce_op op, at::ScalarType dtype) {
  if (op == TM_SUM || op == TM_MEAN) {
    return op == TM_SUM ? 0.0 : std::numeric_limits<double>::quiet_NaN();
  }
  const bool highest = op == TM_AMIN;
  if (c10::isFloatingType(dtype)) {
    return (highest ? 1 : -1) * std::numeric_limits<double>::infinity();
  }
  if (dtype == at::kBool) {
    return highest;
  }
  const bool is_signed = c10::isSignedType(dtype);
  const auto most = static_cast<int64_t>(~uint64_t{0} >>
                                         (64 - 8 * c10::elementSize(dtype) + (is_signed ? 1 : 0)));
  return highest ? most : is_signed ? -most - 1 : 0;
}

} // namespace

Result masked_select(Call &call) {
  const Tensor &self = call.tensor(0);
  const Tensor &mask = call.mask(1);
  broadcast(call, self.sym_sizes(), mask.sym_sizes());
  const tm_view views[] = {view_of(self), view_of(mask)};
  const auto run = [&](tm_packed *out) {
    return tm_masked_select(&call, out, &views[0], &views[1]);
  };
  return {compress(call, {0}, false, self.scalar_type(), TM_CHECK_AT_MOST, run).value};
}

Result pack(Call &call) {
  const Tensor &self = call.tensor(0);
  const Tensor &mask = call.mask(1);
  const Sizes sizes = packed_sizes(call, self, mask, size_argument(call, call[2]));
  const at::Scalar number = call[3].toScalar();
  // The default must suit every dtype, and float8_e8m0fnu has no zero.
  const bool is_default = call[3].isInt() && number.toLong() == 0;
  const Element fill = is_default ? Element{} : call.element(number, self.scalar_type());
  return compress(call, sizes, !call[2].isNone(), self.scalar_type(), parse_check(call, 4),
                  [&](tm_packed *out) {
                    const tm_view views[] = {view_of(self), view_of(mask)};
                    return tm_pack(&call, out, &views[0], &views[1], fill.bytes.data());
                  });
}

Result mask_indices(Call &call) {
  const Tensor &mask = call.mask(0);
  return compress(call, {size_argument(call, call[1])}, !call[1].isNone(), at::kLong,
                  parse_check(call, 3), [&](tm_packed *out) {
                    const tm_view view = view_of(mask);
                    return tm_mask_indices(&call, out, &view, call[2].toInt());
                  });
}

Result masked_scatter(Call &call) {
  const Tensor &self = call.tensor(0);
  const Tensor &mask = call.mask(1);
  check_same_dtype(call, self, call.tensor(2), "source");
  const Tensor out = self_or_broadcast(call, self, mask);
  if (!call.is_meta()) {
    const Tensor safe_mask = call.apart_from_self(mask);
    const Tensor source = contiguous(call.stored_like_self(call.tensor(2)));
    const tm_view views[] = {view_of(out), view_of(self), view_of(safe_mask)};
    const tm_packed packed{view_of(source).data, source.numel(), nullptr, TM_CHECK_AT_MOST};
    call.check(tm_masked_scatter(&call, &views[0], &views[1], &views[2], &packed));
  }
  return {out};
}

Result unpack(Call &call) {
  const Tensor &self = call.tensor(0);
  const Tensor &mask = call.mask(1);
  const Tensor &rows = call.tensor(2);
  const bool accumulate = call[3].toBool();
  const tm_check check = parse_check(call, 4);
  check_same_dtype(call, self, rows, "rows");
  TORCH_CHECK(rows.dim() > 0, call, "rows must have at least one dimension");
  const Sizes sizes = packed_sizes(call, self, mask, rows.sym_size(0));
  TORCH_CHECK(same_sizes(sizes, rows.sym_sizes()), call, "a row of self has shape ",
              c10::SymIntArrayRef(sizes).slice(1), ", but a row of rows has ",
              rows.sym_sizes().slice(1));
  TORCH_CHECK(!accumulate || core_dtype(self.scalar_type()) != TM_OPAQUE, call,
              "cannot accumulate in dtype ", self.scalar_type());
  const Tensor out = call.in_place() ? self : call.allocate(self.sym_sizes(), self.scalar_type());
  if (!call.is_meta()) {
    const Tensor safe_mask = call.apart_from_self(mask);
    const Tensor source = contiguous(call.stored_like_self(rows));
    const tm_view views[] = {view_of(out), view_of(self), view_of(safe_mask)};
    const tm_packed packed{view_of(source).data, source.size(0), nullptr, check};
    call.check(tm_unpack(&call, &views[0], &views[1], &views[2], &packed, accumulate));
  }
  return {out};
}

Result masked_fill(Call &call) {
  const Tensor &self = call.tensor(0);
  const Tensor &mask = call.mask(1, is_0_dim(call, 1));
  const at::ScalarType dtype = self.scalar_type();
  Branch value;
  if (call[2].isTensor()) {
    value.tensor = call.tensor(2, /*may_be_on_host=*/true);
    TORCH_CHECK(value.tensor.dim() == 0, call, "value must be a number or a 0-dim tensor, but has ",
                value.tensor.dim(), " dimensions");
  } else {
    value.number = call.element(call[2].toScalar(), dtype);
  }
  const Tensor out = self_or_broadcast(call, self, mask);
  if (call.is_meta()) {
    return {out};
  }
  if (!value.tensor.defined() && (self.is_conj() || self.is_neg())) {
    value.tensor = at::scalar_tensor(call[2].toScalar(), at::dtype(dtype));
  }
  if (value.tensor.defined()) {
    if (value.tensor.scalar_type() != dtype) {
      if (value.tensor.is_cpu()) {
        call.element(value.tensor.item(), dtype); // raises if it does not fit
      }
      value.tensor = value.tensor.to(dtype);
    }
    value.tensor = call.stored_like_self(value.tensor);
  }
  blend(call, out, call.apart_from_self(mask), std::move(value), {self});
  return {out};
}

Result where(Call &call) {
  const at::ScalarType dtype = promote(call[1], call[2]);
  const Tensor &condition = call.mask(0, is_0_dim(call, 0));
  Sizes sizes(condition.sym_sizes().begin(), condition.sym_sizes().end());
  Branch branches[2];
  for (size_t i = 1; i <= 2; i++) {
    if (call[i].isTensor()) {
      branches[i - 1].tensor = call.tensor(i, is_0_dim(call, i));
      sizes = broadcast(call, sizes, call[i].toTensor().sym_sizes());
    } else {
      branches[i - 1].number = call.element(call[i].toScalar(), dtype);
    }
  }
  const Tensor out = call.allocate(
      sizes, dtype, strides_like(sizes, {condition, branches[0].tensor, branches[1].tensor}));
  if (call.is_meta()) {
    return {out};
  }
  bool out_is_free = true;
  for (Branch &branch : branches) {
    if (!branch.tensor.defined() || branch.tensor.scalar_type() == dtype) {
      continue;
    }
    // Converting into the output saves a full-size temporary.
    const bool into_out = out_is_free && out.dim() > 0 && branch.tensor.sizes() == out.sizes();
    branch.tensor = into_out ? out.copy_(branch.tensor) : branch.tensor.to(dtype);
    out_is_free &= !into_out;
  }
  blend(call, out, condition, std::move(branches[0]), std::move(branches[1]));
  return {out};
}

Result bool_add(Call &call) {
  return bool_binary(call, TM_OR);
}

Result bool_mul(Call &call) {
  return bool_binary(call, TM_AND);
}

Result bool_not(Call &call) {
  const Tensor &self = bool_argument(call, 0);
  const Tensor out =
      call.allocate(self.sym_sizes(), at::kBool, strides_like(self.sym_sizes(), self));
  if (!call.is_meta()) {
    const tm_view views[] = {view_of(out), view_of(self)};
    call.check(tm_bool_not(&call, &views[0], &views[1]));
  }
  return {out};
}

Result normalize(Call &call) {
  const Tensor &image = call.tensor(0);
  const at::ScalarType from = image.scalar_type();
  const at::ScalarType to = call.in_place() || call[4].isNone() ? from : call[4].toScalarType();
  TORCH_CHECK_TYPE(is_plain_float(from) || from == at::kByte, call,
                   "the image should be a float tensor, or uint8 with a dtype, but is ", from);
  TORCH_CHECK_TYPE(is_plain_float(to), call, "the result should be a float tensor, but would be ",
                   to, from == at::kByte ? "; a uint8 image needs dtype=, out of place" : "");
  TORCH_CHECK_VALUE(image.dim() >= 3, call, "expected an image of shape [..., C, H, W], but got ",
                    image.sym_sizes());
  const at::ScalarType compute =
      from == at::kDouble || to == at::kDouble ? at::kDouble : at::kFloat;
  ChannelValues mean(call, 1, image.sym_size(-3), compute);
  ChannelValues std(call, 2, image.sym_size(-3), compute);
  // A negative view cannot be computed in the form that it is stored in.
  const bool direct = call.in_place() && !image.is_neg();
  const Tensor out =
      direct ? image
             : call.allocate(image.sym_sizes(), to,
                             image_strides(call, image, call.in_place() ? IValue() : call[5]));
  if (call.is_meta()) {
    // While tracing, the error is left to the compiled graph, which raises it as a ValueError.
    if (std.is_list() && !image.key_set().has(c10::DispatchKey::Python)) {
      const tm_view values = std.view();
      call.check(tm_check_std(&call, &values, core_dtype(to)));
    }
    return {out};
  }
  const Tensor source = image.is_neg() ? out.copy_(image) : image;
  const tm_view views[] = {view_of(out), view_of(source), mean.view(), std.view()};
  call.check(tm_normalize(&call, &views[0], &views[1], &views[2], &views[3], call[3].toDouble()));
  if (call.in_place() && !direct) {
    image.copy_(out);
  }
  return {out};
}

Result masked_reduce(Call &call, tm_reduce_op op) {
  const Tensor &self = call.tensor(0);
  const Tensor &mask = call.mask(1);
  const at::ScalarType from = self.scalar_type();
  const bool integral = c10::isIntegralType(from, /*includeBool=*/true) && from != at::kUInt64;
  TORCH_CHECK(is_plain_float(from) || (integral && op != TM_MEAN), call, "dtype ", from,
              " is not supported; convert it to a floating dtype first");
  check_broadcasts_to(call, mask, self);
  const uint64_t dims = reduced_dims(call, call[2], self.dim());
  const at::ScalarType to = integral && op == TM_SUM ? at::kLong : from;
  const Element empty =
      call.element(call[4].isNone() ? result_of_nothing(op, to) : call[4].toScalar(), to);
  const Tensor out = call.allocate(reduced_sizes(self.sym_sizes(), dims, call[3].toBool()), to);
  if (!call.is_meta()) {
    const tm_view views[] = {view_of(self), view_of(mask)};
    call.check(tm_masked_reduce(&call, out.mutable_data_ptr(), &views[0], &views[1], dims, op,
                                empty.bytes.data()));
  }
  return {out};
}

Result bool_reduce(Call &call, tm_reduce_op op, bool needs_elements) {
  const Tensor &self = bool_argument(call, 0);
  // torch.any and torch.all, alone among reductions, take an empty list to mean no dimension.
  const bool nothing =
      op != TM_COUNT && !needs_elements && !call[1].isNone() && call[1].toListRef().empty();
  const uint64_t dims = nothing ? 0 : reduced_dims(call, call[1], self.dim());
  for (int64_t d = 0; needs_elements && d < self.dim(); d++) {
    if (dims >> d & 1) {
      TORCH_SYM_CHECK(self.sym_size(d).sym_ne(0), call, "cannot reduce dimension ", d,
                      ", which has size 0");
    }
  }
  const Tensor out = call.allocate(reduced_sizes(self.sym_sizes(), dims, call[2].toBool()),
                                   op == TM_COUNT ? at::kLong : at::kBool);
  if (!call.is_meta()) {
    const tm_view view = view_of(self);
    call.check(tm_bool_reduce(&call, out.mutable_data_ptr(), &view, dims, op));
  }
  return {out};
}

} // namespace torchmask::kernels
