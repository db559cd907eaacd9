#include "apps/mnist/commands.h"

#include "apps/common/arguments.h"
#include "apps/mnist/recipe.h"

namespace backtape::mnist {
namespace {

void add_data_flags(CLI::App& command, Source& source) {
  command
      .add_option("--data", source.path,
                  "A folder or file: IDX, CSV, NPY, NPZ, or a folder of pictures for each class\n"
                  "(default: $MNIST_DIR, else the cache, else a download)")
      ->type_name("PATH");
  command.add_option("--dataset", source.dataset, "Which set to look for, and to name the classes after")
      ->transform(CLI::IsMember({"mnist", "fashion-mnist"}, CLI::ignore_case));
  command.add_option("--label", source.label, "A table's label column: its name, first or last (default: detected)");
  command.add_flag("--offline", source.offline, "Never download");
}

/// For the commands that read a training set afresh. A model remembers these.
void add_schema_flags(CLI::App& command, Source& source) {
  command
      .add_option("--ignore", source.ignore, "A table's columns to leave out: names, or numbers if it has no header")
      ->delimiter(',')
      ->type_name("NAME,NAME");
  const std::map<std::string, data::Form> forms = {
      {"features", data::Form::Features}, {"pictures", data::Form::Pictures}, {"grey", data::Form::GreyPictures}};
  command
      .add_option_function<std::string>(
          "--as", [&source, forms](const std::string& name) { source.form = forms.at(name); },
          "What the examples are (default: detected)")
      ->transform(CLI::IsMember(forms, CLI::ignore_case));
}

CLI::Option* add_model_flag(CLI::App& command, std::string& path) {
  return command.add_option("--model", path, "A model.safetensors that train wrote")->type_name("FILE");
}

}  // namespace

int run(int argc, const char* const* argv) {
  CLI::App program("Trains a classifier on MNIST or on your own data, and checks its gradients.", "backtape-mnist");
  program.require_subcommand(0, 1);  // so that an unknown one is named
  program.footer("Each subcommand has its own --help. Exit status: 0, 1 for a failure, 2 for wrong usage.");
  Arguments arguments;
  app::Console console;

  CLI::App& training = *program.add_subcommand("train", "Train a model, test it, and save it with a report");
  const RecipeFlags flags(training);
  training.add_option("--out", arguments.out, "Folder for the results (default: a new one under runs/)")
      ->type_name("DIR");
  auto* resume =
      training.add_flag("--resume", arguments.resume, "Go on from the checkpoint in --out, or in the newest run");
  training.add_flag("--overwrite", arguments.overwrite, "Replace the model that --out holds")->excludes(resume);
  training.add_option("--log-every", arguments.log_every, "Also print the loss every N steps")
      ->transform(app::at_least(1));

  CLI::App& evaluating = *program.add_subcommand("eval", "Measure a saved model on the test set");
  add_model_flag(evaluating, arguments.model)->required();

  CLI::App& predicting = *program.add_subcommand("predict", "Label your own pictures or rows");
  add_model_flag(predicting, arguments.model)->required();
  predicting
      .add_option("inputs", arguments.inputs,
                  "PNG or JPEG files, folders or lists of them, or tables or arrays of examples")
      ->required()
      ->type_name("PATH");
  predicting.add_option("--csv", arguments.csv, "Also write the labels as Kaggle's ImageId,Label file")
      ->type_name("FILE");
  predicting.add_option("--save-seen", arguments.seen, "Save each picture as the model saw it")->type_name("DIR");
  predicting.add_option("--label", arguments.source.label, "A table's label column, to leave out (default: detected)");

  CLI::App& checking =
      *program.add_subcommand("check", "Hold the tape's gradients against analytic ones and central differences");
  app::add_hidden_flag(checking, arguments.hidden)->excludes(add_model_flag(checking, arguments.model));

  CLI::App& exporting =
      *program.add_subcommand("export", "Write a saved model as ONNX, from raw pixels or numbers to logits");
  add_model_flag(exporting, arguments.model)->required();
  exporting.add_option("--onnx", arguments.onnx, "The file to write")->required()->type_name("FILE");

  for (CLI::App* command : {&training, &evaluating, &checking}) add_data_flags(*command, arguments.source);
  for (CLI::App* command : {&training, &checking}) add_schema_flags(*command, arguments.source);
  for (CLI::App* command : program.get_subcommands({})) app::add_common_flags(*command, console);

  return app::run(program, console, argc, argv, [&] {
    if (program.get_subcommands().empty())
      throw app::UsageError("name a command: train, eval, predict, check or export");
    if (training.parsed()) return train(arguments, flags, console);
    if (predicting.parsed()) return predict(arguments, console);
    if (exporting.parsed()) return export_onnx(arguments, console);
    return evaluating.parsed() ? eval(arguments, console) : check(arguments, console);
  });
}

}  // namespace backtape::mnist
