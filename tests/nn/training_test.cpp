#include <sys/resource.h>

#include <csignal>

#include "tests/support/support.h"

namespace backtape::nn {
namespace {

/// A run with every kind of state: batch norm, dropout, moments, a schedule, shuffling and shifts.
struct FullRun {
  explicit FullRun(std::uint64_t seed)
      : model((manual_seed(seed), Sequential{Flatten(), Linear(120, 8), BatchNorm1d(8), Dropout(0.3), Linear(8, 3)})) {}

  History go(TrainOptions options) {
    options.schedule = &schedule;
    options.validation = &validation;
    return train(
        model, optimizer, loader,
        [&](const data::Batch& batch) {
          const Tensor logits = model(batch.x);
          return StepResult(cross_entropy(logits, batch.y), logits);
        },
        options);
  }

  Sequential model;
  AdamW optimizer{model.parameters(), {.lr = 0.01}};
  Schedule schedule = OneCycleLR(optimizer, 16);
  data::Batch all = bars(50, 1);
  data::DataLoader loader{data::Dataset(all.x, all.y),
                          {.batch = 16, .shuffle = true, .augment = data::random_shift(1)}};
  data::DataLoader validation{data::Dataset(all.x, all.y), {.batch = 20}};
};

TEST(Resume, FromAnyStepEndsAsAnUnbrokenRunDoes) {
  const TempFolder folder;
  FullRun whole(0);
  const History expected = whole.go({.epochs = 4, .patience = 9});
  for (int64_t stop = 1; stop <= 16; ++stop) {
    const auto until_stop = [&](const Progress& progress) { return progress.step < stop; };
    EXPECT_TRUE(
        FullRun(0).go({.epochs = 4, .patience = 9, .on_step = until_stop, .checkpoint = folder / "state"}).interrupted);
    FullRun resumed(99);
    const History history = resumed.go({.epochs = 4, .patience = 9, .checkpoint = folder / "state", .resume = true});
    EXPECT_TRUE(identical(resumed.model.state_dict(), whole.model.state_dict())) << "after step " << stop;
    ASSERT_EQ(history.epochs.size(), 4);
    EXPECT_EQ(history.epochs[1].training.loss, expected.epochs[1].training.loss);
  }
}

TEST(Resume, AShuffledValidationLoaderGoesOnWhereItWas) {
  const TempFolder folder;
  const auto last_loss = [&](int64_t epochs, bool resume) {
    manual_seed(0);
    const data::Dataset set(randn({30, 3}), randint(0, 2, {30}));
    data::DataLoader loader(set, {.batch = 10});
    data::DataLoader validation(set, {.batch = 8, .shuffle = true, .drop_last = true});
    Linear model(3, 2);
    SGD optimizer(model.parameters(), {.lr = 0.1});
    const auto step = [&](const data::Batch& batch) { return cross_entropy(model(batch.x), batch.y); };
    const TrainOptions options{
        .epochs = epochs, .validation = &validation, .checkpoint = folder / "run", .resume = resume};
    return train(model, optimizer, loader, step, options).epochs.back().validation.loss;
  };
  const double whole = last_loss(4, false);
  last_loss(2, false);
  EXPECT_EQ(last_loss(4, true), whole);
}

TEST(Resume, AFullDiskLeavesTheLastCheckpointWhole) {
  const TempFolder folder;
  FullRun(0).go({.epochs = 1, .checkpoint = folder / "state"});
  const std::string before = contents_of(folder / "state");
  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  const rlimit tight{1000, limit.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  const std::string message =
      error_of([&] { FullRun(0).go({.epochs = 2, .checkpoint = folder / "state", .resume = true}); });
  setrlimit(RLIMIT_FSIZE, &limit);
  EXPECT_THAT(message, HasSubstr("state: cannot write it"));
  EXPECT_TRUE(contents_of(folder / "state") == before);
}

TEST(Resume, ACheckpointThatDoesNotFitChangesNothing) {
  const TempFolder folder;
  FullRun(0).go({.epochs = 1, .checkpoint = folder / "state", .settings = {{"width", "8"}}});
  FullRun run(1);
  EXPECT_ERROR(run.go({.checkpoint = folder / "state", .resume = true, .settings = {{"width", "9"}}}),
               "began with width 8");
  Linear other(2, 2);
  EXPECT_ERROR(load_checkpoint({other, run.optimizer, &run.loader, &run.schedule}, folder / "state"), "do not fit");
  EXPECT_ERROR(load_checkpoint({run.model, run.optimizer}, folder / "state"), "saved with a schedule");
  EXPECT_TRUE(identical(run.optimizer.state_dict(), FullRun(1).optimizer.state_dict()));
  EXPECT_TRUE(identical(run.model.state_dict(), FullRun(1).model.state_dict()));
}

TEST(Training, EvaluationRestoresEachModulesMode) {
  FullRun run(0);
  run.model.at(2).eval();
  run.go({.epochs = 1});
  EXPECT_TRUE(run.model.at(3).is_training());
  EXPECT_EQ(run.model.at<BatchNorm>(2).num_batches_tracked.item(), 0);
}

TEST(Network, LearnsWithEveryCostActivationAndKindOfTarget) {
  const auto [pictures, labels] = bars(60, 2);
  const Tensor x = pictures.flatten(1) / 255;
  const std::vector<std::string> activations = {"sigmoid", "Tanh", "ReLU", "elu", "softplus", "identity"};
  for (size_t i = 0; const char* cost : {"softmax_cross_entropy", "sigmoid_cross_entropy", "MSE", "hinge"}) {
    for (const Tensor& y : {labels, one_hot(labels), labels.to(kFloat64).unsqueeze(1)}) {
      manual_seed(0);
      Network network;
      network.add(8, activations[i++ % 6]).add(3).finish(cost);
      const History history = network.fit(x, y, {.lr = 0.01, .epochs = 40, .batch = 32});
      EXPECT_LT(history.epochs.back().training.loss, history.epochs[0].training.loss) << cost;
      EXPECT_EQ(network.evaluate(x, y).accuracy, 1) << cost;
      EXPECT_TRUE(identical(network.clone().predict(x), labels));
      EXPECT_TRUE(identical(network.predict(x[5]), labels[5]));
    }
  }
}

TEST(Network, HasOneOutputForRegressionAndForTwoClasses) {
  manual_seed(0);
  const Tensor x = randn({200, 2}, kFloat64);
  const Tensor y = matmul(x, tensor({2.0, -1.0}, kFloat64)) + 0.5;
  Network line(2, {.initializer = "normal"});
  line.add(1).finish("mse");
  EXPECT_EQ(line.parameters()[1].item(), 0);
  EXPECT_EQ(line.fit(x, y).epochs.size(), 10);
  line.fit(x, y, {.lr = 0.1, .optimizer = "SGD", .epochs = 100});
  EXPECT_MATCH(line.predict_raw(tensor({1, 1})), tensor({1.5}), 1e-3);
  EXPECT_TRUE(std::isnan(line.evaluate(x, y).accuracy));
  EXPECT_ERROR(line.predict(x), "use predict_raw");

  Network gate(2);
  gate.add(1).finish("sigmoid_cross_entropy").fit(x, y > 0, {.lr = 0.1, .epochs = 300});
  EXPECT_GT(gate.evaluate(x, y > 0).accuracy, 0.97);
  EXPECT_MATCH(mean(gate.predict(x) == (y > 0)), tensor(gate.evaluate(x, y > 0).accuracy));
}

TEST(Network, TakesItsInputsFromALoadedState) {
  Network trained(5);
  Network loaded;
  for (Network* network : {&trained, &loaded}) network->add(3, "tanh").add(2).finish("mse").to(kFloat64);
  loaded.load_state_dict(trained.state_dict());
  EXPECT_TRUE(identical(loaded.predict_raw(eye(5)), trained.predict_raw(eye(5))));
  EXPECT_ERROR(loaded.predict(eye(5)), "are not known to be");
  loaded.evaluate(eye(5), zeros({5}, kInt64));
  EXPECT_EQ(loaded.predict(eye(5)).shape(), Shape(5));
}

TEST(Network, StopsEarlyAndGoesBackToItsBestWeights) {
  manual_seed(0);
  Network network(20);
  network.add(50, "relu").add(2).finish("cross_entropy");
  std::vector<StateDict> states;
  const auto remember = [&](const History& /*history*/) {
    return states.push_back(network.clone().state_dict()), true;
  };
  const History history =
      network.fit(randn({60, 20}), randint(0, 2, {60}),
                  {.lr = 0.01, .epochs = 500, .validation_split = 0.5, .patience = 5, .on_epoch = remember});
  EXPECT_EQ(history.epochs.size(), history.best_epoch + 6);
  EXPECT_TRUE(identical(network.state_dict(), states[history.best_epoch]));
}

TEST(Network, SaysWhatIsWrong) {
  EXPECT_ERROR(Network().add(3, "swish"), "choose from identity");
  EXPECT_ERROR(Network().add(3).fit(ones({2, 2}), tensor({0, 1})), "finish it with a cost");
  EXPECT_ERROR(Network().add(1).finish("cross_entropy"), "sigmoid_cross_entropy");
  EXPECT_ERROR(Network().add(2, "sigmoid").finish("sigmoid_cross_entropy"), "leave the last layer's sigmoid out");
  Network network(2);
  network.add(3).finish("cross_entropy");
  EXPECT_ERROR(network.fit(ones({2, 4}), tensor({0, 1})), "takes 2 inputs");
  EXPECT_ERROR(network.fit(ones({2, 2}), tensor({0, 3})), "label 3");
  EXPECT_ERROR(network.fit(ones({2, 2}), tensor({0.5, 1.0})), "class indices");
  EXPECT_ERROR(network.fit(ones({2, 2}), ones({2, 3})), "not probabilities");
  EXPECT_ERROR(network.fit(full({2, 2}, NAN), tensor({0, 1})), "the loss is");
}

TEST(Models, AQLearningAgentWithATargetNetworkFindsTheGoal) {
  // A corridor of six cells with a reward at its right end; action 1 goes right.
  manual_seed(0);
  Sequential online{Embedding(6, 8), Tanh(), Linear(8, 2)};
  Sequential target = online.clone();
  Adam optimizer(online.parameters(), {.lr = 0.01});
  for (int step = 0; step < 600; ++step) {
    const Tensor states = randint(0, 5, {32});
    const Tensor actions = randint(0, 2, {32});
    const Tensor next = clamp(states + 2 * actions - 1, 0);
    const Tensor wanted = where(next == 5, 1, 0.9 * max(target(next).detach(), 1).values);
    optimizer.zero_grad();
    huber_loss(gather(online(states), 1, actions.unsqueeze(1)).squeeze(1), wanted).backward();
    optimizer.step();
    if (step % 40 == 0) target.load_state_dict(online.state_dict());
  }
  const auto [values, choices] = max(online(arange(5)), 1);
  EXPECT_MATCH(choices, ones({5}));
  EXPECT_MATCH(values, pow(0.9, 4 - arange(5)), 0.02);
}

TEST(Models, AGraphNetworkLabelsTwoRingsFromOneNodeEach) {
  struct GraphNetwork : Module {
    Tensor& features = add_parameter("features", 0.01 * randn({12, 8}));
    ModuleList<Linear>& rounds = add("rounds", ModuleList<Linear>(3, 8, 8));
    Linear& head = add("head", Linear(8, 2));

    Tensor forward(const Tensor& from, const Tensor& to) {
      Tensor h = features;
      for (Linear& round : rounds) h = tanh(round(index_add(h, 0, to, h[from]) / 3));
      return head(h);
    }
  };
  manual_seed(0);
  GraphNetwork model;
  const Tensor neighbours = tensor({1, 2, 3, 4, 5, 0, 7, 8, 9, 10, 11, 6});
  const auto predict = [&] { return model.forward(cat({arange(12), neighbours}), cat({neighbours, arange(12)})); };
  Adam optimizer(model.parameters(), {.lr = 0.02});
  for (int step = 0; step < 100; ++step) {
    optimizer.zero_grad();
    cross_entropy(predict()[tensor({0, 6})], tensor({0, 1})).backward();
    optimizer.step();
  }
  EXPECT_MATCH(argmax(predict(), 1), arange(12) >= 6);
}

}  // namespace
}  // namespace backtape::nn
