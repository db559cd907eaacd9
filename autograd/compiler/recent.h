#pragma once

#include <backtape/autograd/detail/pool.h>

#include <algorithm>
#include <memory>
#include <mutex>

namespace backtape::detail {

/// What a thing was made for.
using Key = pool::Vector<std::int64_t>;

/// The things that were used last, for any number of threads. Several may have one key.
template <class T>
class Recent {
 public:
  std::shared_ptr<T> find(const Key& key, const auto& accepts) {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find_if(
        items_, [&](const Item& item) { return std::ranges::equal(item.key, key) && accepts(*item.thing); });
    if (found == items_.end()) return nullptr;
    std::rotate(items_.begin(), found, found + 1);
    return items_.front().thing;
  }

  std::shared_ptr<T> add(const Key& key, std::shared_ptr<T> thing) {
    const std::lock_guard lock(mutex_);
    if (items_.size() == kCapacity) items_.pop_back();
    items_.insert(items_.begin(), {{key.begin(), key.end()}, thing});
    return thing;
  }

  /// No lock is held while `make` runs.
  std::shared_ptr<T> find_or_make(const Key& key, const auto& make) {
    std::shared_ptr<T> found = find(key, [](const T& /*any*/) { return true; });
    return found ? found : add(key, make());
  }

  void erase_if(const auto& is_unwanted) {
    const std::lock_guard lock(mutex_);
    std::erase_if(items_, [&](const Item& item) { return is_unwanted(*item.thing); });
  }

 private:
  static constexpr std::size_t kCapacity = 32;
  struct Item {
    std::vector<std::int64_t> key;
    std::shared_ptr<T> thing;
  };

  std::mutex mutex_;
  std::vector<Item> items_;
};

}  // namespace backtape::detail
