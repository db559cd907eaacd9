#pragma once

#include <bit>
#include <cstdint>
#include <utility>
#include <vector>

namespace backtape::detail {

inline std::uint64_t mixed(std::uint64_t hash, std::uint64_t word) {
  return (std::rotl(hash, 23) ^ word) * 0x9E3779B97F4A7C15;
}

/// Finds equal items in a list that is kept elsewhere. A std::unordered_set would allocate for each, which costs more
/// than the op that the item stands for.
class IndexTable {
 public:
  /// The index for which `is_equal` holds among those with this hash. If there is none, `fresh` is added.
  std::uint32_t find_or_add(std::uint64_t hash, std::size_t fresh, const auto& is_equal) {
    if (2 * count_ >= places_.size()) grow();
    const auto tag = static_cast<std::uint32_t>(hash >> 32);
    Place* place = first_place(tag);
    for (; place->index != kFree; place = next_place(place)) {
      if (place->tag == tag && is_equal(place->index)) return place->index;
    }
    ++count_;
    *place = {tag, static_cast<std::uint32_t>(fresh)};
    return place->index;
  }

 private:
  static constexpr std::uint32_t kFree = ~0U;
  struct Place {
    std::uint32_t tag = 0;
    std::uint32_t index = kFree;
  };

  Place* first_place(std::uint32_t tag) { return &places_[tag * std::uint64_t{places_.size()} >> 32]; }
  Place* next_place(Place* place) { return place == &places_.back() ? places_.data() : place + 1; }

  void grow() {
    for (const Place& old : std::exchange(places_, std::vector<Place>(places_.empty() ? 32 : 4 * places_.size()))) {
      if (old.index == kFree) continue;
      Place* place = first_place(old.tag);
      while (place->index != kFree) place = next_place(place);
      *place = old;
    }
  }

  std::vector<Place> places_;
  std::size_t count_ = 0;
};

}  // namespace backtape::detail
