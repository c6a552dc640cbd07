// masked_select by Highway's Compress, as a rival. It is built for the processor at hand.
#include <hwy/highway.h>

namespace hn = hwy::HWY_NAMESPACE;

namespace {

template <class Tag> auto load_mask(Tag tag, const uint8_t *mask) {
  using Element = hn::TFromD<Tag>;
  const auto bytes = hn::LoadU(hn::Rebind<uint8_t, Tag>(), mask);
  if constexpr (sizeof(Element) == 1) {
    return hn::Ne(bytes, hn::Zero(tag));
  } else if constexpr (sizeof(Element) == 8) {
    const auto words = hn::PromoteTo(hn::Rebind<uint32_t, Tag>(), bytes);
    return hn::Ne(hn::PromoteTo(tag, words), hn::Zero(tag));
  } else {
    return hn::Ne(hn::PromoteTo(tag, bytes), hn::Zero(tag));
  }
}

template <class Element>
size_t compress(void *out, const void *in, const uint8_t *mask, size_t n, bool in_registers) {
  const hn::ScalableTag<Element> tag;
  auto *to = static_cast<Element *>(out);
  const auto *from = static_cast<const Element *>(in);
  size_t count = 0;
  for (size_t i = 0; !in_registers && i < n; i += hn::Lanes(tag)) {
    count += hn::CompressStore(hn::LoadU(tag, from + i), load_mask(tag, mask + i), tag, to + count);
  }
  for (size_t i = 0; in_registers && i < n; i += hn::Lanes(tag)) {
    const auto kept = load_mask(tag, mask + i);
    hn::StoreU(hn::Compress(hn::LoadU(tag, from + i), kept), tag, to + count);
    count += hn::CountTrue(tag, kept);
  }
  return count;
}

} // namespace

// `n` is a multiple of 64, and `out` has room for as many elements.
extern "C" size_t highway_select(void *out, const void *in, const uint8_t *mask, size_t n,
                                 int width, bool in_registers) {
  return width == 1   ? compress<uint8_t>(out, in, mask, n, in_registers)
         : width == 2 ? compress<uint16_t>(out, in, mask, n, in_registers)
         : width == 4 ? compress<uint32_t>(out, in, mask, n, in_registers)
                      : compress<uint64_t>(out, in, mask, n, in_registers);
}
