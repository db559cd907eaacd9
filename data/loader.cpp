#include <backtape/autograd/ops/factories.h>
#include <backtape/autograd/ops/views.h>
#include <backtape/data/loader.h>

#include <algorithm>

namespace backtape::data {

DataLoader::DataLoader(Dataset dataset, LoaderOptions options)
    : dataset_(std::move(dataset)), options_(std::move(options)) {
  require(options_.batch >= 1, "DataLoader: the batch size is {}", options_.batch);
  require(!options_.drop_last || options_.batch <= dataset_.size(),
          "DataLoader: {} examples do not fill one batch of {}", dataset_.size(), options_.batch);
  options_.batch = std::min(options_.batch, dataset_.size());
  if (options_.shuffle || options_.augment) position_.seed = options_.seed ? *options_.seed : default_generator()();
}

int64_t DataLoader::size() const {
  return options_.drop_last ? dataset_.size() / options_.batch : (dataset_.size() - 1) / options_.batch + 1;
}

void DataLoader::seek(const Position& position) {
  require(position.epoch >= 0 && position.batch >= 0 && position.batch < size(),
          "DataLoader: there is no batch {} of epoch {}; an epoch has {}", position.batch, position.epoch, size());
  position_ = position;
  if (options_.shuffle) order_ = Tensor();
}

void DataLoader::leave_broken_epoch() {
  if (position_.batch != 0) seek({position_.seed, position_.epoch + 1, 0});
}

Slice DataLoader::own_part(int64_t examples) const {
  if (group_ == nullptr) return Slice();
  // A rank that is left without examples runs the first rank's, at no weight.
  const int64_t busy = std::clamp<int64_t>(examples / 2, 1, group_->size());
  const int64_t rank = group_->rank() < busy ? group_->rank() : 0;
  group_->first = examples * rank / busy;
  group_->count = examples * (rank + 1) / busy - group_->first;
  group_->whole = examples;
  group_->share = group_->rank() < busy ? static_cast<double>(group_->count) / static_cast<double>(examples) : 0;
  return Slice(group_->first, group_->first + group_->count);
}

Batch DataLoader::next() {
  const Generator of_epoch(Generator(position_.seed).peek(position_.epoch));
  if (!order_.defined()) {
    Generator shuffler(of_epoch.peek(0));
    order_ = options_.shuffle ? randperm(dataset_.size(), shuffler) : arange(dataset_.size());
  }
  const int64_t first = position_.batch * options_.batch;
  const Tensor rows = slice(order_, 0, first, first + options_.batch);
  const Slice part = own_part(rows.numel());
  Batch batch = dataset_.get(group_ == nullptr ? rows : rows[part]);
  Generator of_batch(of_epoch.peek(1 + position_.batch));
  if (group_ != nullptr) {
    // Each rank draws other numbers, as for noise, and a resumed run draws the same ones again.
    default_generator() = Generator(~of_batch.peek(group_->rank()));
    if (options_.augment) batch.x = options_.augment(dataset_.get(rows).x, of_batch)[part];
    for (Tensor* values : {&batch.x, &batch.y}) {
      if (values->defined()) group_->mark(*values = values->reshape(values->shape()));
    }
  } else if (options_.augment) {
    batch.x = options_.augment(batch.x, of_batch);
  }
  if (++position_.batch == size()) seek({position_.seed, position_.epoch + 1, 0});
  return batch;
}

DataLoader::Iterator& DataLoader::Iterator::operator++() {
  batch = {};  // frees the old batch first, so that the new one gets its warm memory
  if (--left >= 0) batch = loader->next();
  return *this;
}

DataLoader::Iterator DataLoader::begin() {
  leave_broken_epoch();
  return {this, size() - 1, next()};
}

}  // namespace backtape::data
