// Tables as columns, and as examples with the columns that real ones have.

#include <backtape/data/files.h>
#include <backtape/data/formats/zip.h>

#include <sys/stat.h>

#include "tests/support/support.h"

namespace backtape::data {
namespace {

using testing::ElementsAre;

struct Columns : testing::Test {
  Table read(const std::string& text, const CsvOptions& options = {}) const {
    return read_csv(folder.write("table.csv", text), options);
  }
  Splits read_pair(const std::string& train, const std::string& test, const ReadOptions& options = {}) const {
    folder.write("pair/train.csv", train);
    folder.write("pair/test.csv", test);
    return read_dataset(folder / "pair", options);
  }
  static std::string rows(int count, const std::function<std::string(int)>& row) {
    std::string text;
    for (int i = 0; i < count; ++i) text += row(i) + "\n";
    return text;
  }
  static std::string notes(const Examples& examples) { return testing::PrintToString(examples.notes); }

  TempFolder folder;
};

TEST_F(Columns, AreFloat64OrCategoriesWithNothingGuessed) {
  const Table table = read("id,time,town,label\n1,1700000000.125,Oslo,0\n\n2,NA,,1\n3,-2e3,\"Bern\u00a0\",1\n");
  EXPECT_THAT(table.names(), ElementsAre("id", "time", "town", "label"));
  EXPECT_THAT(table["time"].to_vector<double>(), ElementsAre(1700000000.125, testing::IsNan(), -2000));
  EXPECT_TRUE(identical(table.numbers({"label", "id"}), tensor({{0, 1}, {1, 2}, {1, 3}}, kFloat64)));
  EXPECT_THAT(table.column("town").categories, ElementsAre("Bern", "Oslo"));
  EXPECT_TRUE(identical(table.codes("town"), tensor({1, -1, 0})));
  EXPECT_EQ(table.line(2), 5);
  EXPECT_ERROR(table["town"], "holds text, such as \"Bern\"");
  EXPECT_ERROR(table["weight"], "no column named \"weight\"");
  EXPECT_ERROR(table.codes("id"), "holds numbers");
}

TEST_F(Columns, KeepTheSpellingOfNumbersAmongText) {
  const std::string codes = "code,n\n" + rows(500, [](int) { return "007,1"; });
  EXPECT_THAT(read(codes + "B2,1").column("code").categories, ElementsAre("007", "B2"));
  EXPECT_THAT(read(codes, {.text = {"code"}}).column("code").categories, ElementsAre("007"));
  EXPECT_THAT(read("a,n\nNone,1\n?,2\nNa,3\n").column("a").categories, ElementsAre("Na", "None"));
  EXPECT_THAT(read("a,n\nEU,1\nNA,2\nAS,3\n").column("a").categories, ElementsAre("AS", "EU", "NA"));
  EXPECT_THAT(read("a,n\n10\" pot,1\n\"a \"\"b\"\"\",2\n").column("a").categories, ElementsAre("10\" pot", "a \"b\""));
}

TEST_F(Columns, FindTheirSeparatorAndHeader) {
  for (const char* text : {"a, b\n1, 20\n3, 4\n", "  a    b\n  1   20\n  3    4\n", "# a b\n1 2e1\n3 4\n",
                           "# made by hand\n# a,b\n1,20\n3,4\n", "a|b\n1|20\n3|4\n", "a;b;\n1,0;20;\n3;4;\n"}) {
    EXPECT_MATCH(read(text).numbers({"a", "b"}), tensor({{1, 20}, {3, 4}})) << text;
  }
  EXPECT_THAT(read("cap,smell\nflat,none\nbell,foul\nflat,foul\n").names(), ElementsAre("cap", "smell"));
  EXPECT_EQ(read("flat,none\nbell,foul\nflat,foul\n").size(), 3);
  EXPECT_EQ(read("2019,2020\n1,2\n3,4\n", {.header = true})["2020"].numel(), 2);
  EXPECT_THAT(read("street,kind\n12 Elm Road,x\n7 Oak Road,y\n").names(), ElementsAre("street", "kind"));
}

TEST_F(Columns, TakeTheDecimalMarkFromTheWholeTable) {
  EXPECT_THAT(read("a;b\n1,234;1\n12,345.5;2\n")["a"].to_vector<double>(), ElementsAre(1234, 12345.5));
  EXPECT_THAT(read("a;b\n1,234;1\n0,5;2\n")["a"].to_vector<double>(), ElementsAre(1.234, 0.5));
  EXPECT_THAT(read("a;b\n1.234;1\n2.000,5;2\n")["a"].to_vector<double>(), ElementsAre(1234, 2000.5));
  EXPECT_ERROR(read("a;b\n1,234;1\n5;2\n"), "\"1,234\" on line 2 could have a decimal comma");
  EXPECT_ERROR(read("a;b\n0.5;1\n0,5;2\n"), "both points and commas");
}

TEST_F(Columns, ComeFromAZipButNotFromAWorkbookOrAPipe) {
  write_zip(folder / "a.csv.zip", {{"a.csv", "a,label\n1.5,x\n2.5,y\n"}, {"__MACOSX/._a.csv", "litter"}}, true);
  EXPECT_MATCH(read_dataset(folder.path).train.inputs, tensor({{1.5}, {2.5}}));
  write_zip(folder / "a.xlsx", {{"xl/workbook.xml", "<workbook/>"}}, false);
  EXPECT_ERROR(read_dataset(folder / "a.xlsx"), "save the sheet as CSV");
  ASSERT_EQ(mkfifo((folder / "pipe.csv").c_str(), 0600), 0);
  EXPECT_ERROR(read_csv(folder / "pipe.csv"), "not a regular file");
}

TEST_F(Columns, BecomeFeaturesAsTheTrainingSetDecides) {
  const auto row = [](int i) {
    return fmt::format("{},{},Person {},{},{},{}", 40 - i, i % 2, i, i % 2 == 0 ? "male" : "Female",
                       i == 3 ? "" : std::to_string(20 + i),
                       i % 3 == 0 ? fmt::format("PC {}", i) : std::to_string(900 + i));
  };
  const auto [train, test] =
      read_pair("PassengerId,Survived,Name,Sex,Age,Ticket\n" + rows(40, row),
                "age,Sex,Survived,PassengerId\n30,female,1,77\nNA,other,0,78\n", {.label = "survived", .exact = true});
  EXPECT_THAT(train.columns, ElementsAre("Age", "Sex=Female", "Sex=male"));
  EXPECT_THAT(notes(train),
              testing::ContainsRegex("PassengerId.*left out.*Name.*left out.*Sex.*one-hot.*Ticket.*Age.*1 missing"));
  EXPECT_THAT(test.inputs.to_vector<double>(), ElementsAre(30, 1, 0, testing::IsNan(), 0, 0));
  EXPECT_THAT(notes(test), testing::ContainsRegex("never saw.*other"));
  EXPECT_THAT(test.ids, ElementsAre("77", "78"));
  EXPECT_ERROR(read_dataset(folder / "pair", {.label = "Survived"}), "is missing");
  EXPECT_THAT(read_dataset(folder / "pair", {.label = "Survived", .ignore = {"age"}}).train.columns,
              ElementsAre("Sex=Female", "Sex=male"));
  EXPECT_ERROR(read_dataset(folder / "pair", {.label = "Survived", .ignore = {"fare"}}), "no column named \"fare\"");
}

TEST_F(Columns, RefuseWhatCouldBeMisread) {
  const std::string good = "a,b,label\n1.5,2,x\n2.5,3,y\n";
  EXPECT_ERROR(read_pair(good, "a,c,label\n1,2,x\n"), "column named \"b\"");
  EXPECT_ERROR(read_pair(good, "a,b,label\n1,2,x\n2,two,y\n"), "\"two\" on line 3");
  EXPECT_ERROR(parse_table("class,a,target\n1,2,0\n0,3,1\n"), "(\"class\") and column 3 (\"target\")");
  EXPECT_ERROR(parse_table("a,label\n1,0\n2,NA\n3,1\n"), "line 3 has no label: \"NA\"");
  EXPECT_ERROR(parse_table("a,b,label\n" + rows(20, [](int) { return "1,2.5,x"; }) + "20,50,Total"),
               "line 22 holds the totals");
  const std::string ages =
      rows(200, [](int i) { return fmt::format("{},{}", i % 4 == 0 ? "unknown" : std::to_string(i), i % 2); });
  EXPECT_ERROR(parse_table("age,label\n" + ages), "\"unknown\" on line 2");
  const std::string people =
      rows(40, [](int i) { return fmt::format("{},{}.5,{}", i % 2 == 0 ? "m" : "f", i, i % 3); });
  EXPECT_ERROR(parse_table("sex,age,lived\n" + people), "both column 1 (\"sex\") and column 3");
}

TEST_F(Columns, GiveTheTestSetTheTrainingSetsClasses) {
  const auto [train, test] =
      read_pair("1.5, 2, no\n2.5, 3, None\n3.5, 4, no\n", "|a title\n1.5, 2, no.\n2.5, 3, yew.\n");
  EXPECT_THAT(test.labels.classes, ElementsAre("None", "no", "yew."));
  EXPECT_MATCH(test.labels.indices, tensor({1, 2}));
  EXPECT_THAT(notes(test), testing::ContainsRegex("lacks, such as .*yew"));
}

TEST_F(Columns, OfAValidationSetAreReadWhenNamedOrWhenThereIsNoTestSet) {
  const auto write = [&](const std::string& name, int count) {
    folder.write("X_" + name + ".csv", "a,b\n" + rows(count, [](int) { return "1.5,2"; }));
    folder.write("y_" + name + ".csv", "kind\n" + rows(count, [](int i) { return std::to_string(i % 2); }));
  };
  write("train", 6);
  write("val", 4);
  EXPECT_EQ(read_dataset(folder.path).test.size(), 4);
  write("test", 3);
  EXPECT_EQ(read_dataset(folder.path).test.size(), 3);
  EXPECT_EQ(read_dataset(folder / "X_val.csv").train.size(), 4);
}

TEST_F(Columns, TakeLabelsFromAFileOfTheirOwn) {
  folder.write("X_train.csv", ",a,shelf\n7,1.5,0\n3,2.5,1\n5,3.5,1\n");
  for (const char* labels : {"kind\n4\n4\n6\n", "0\n4\n4\n6\n", "4\n4\n6\n", ",kind\n7,4\n3,4\n5,6\n", "b\nb\nc\n"}) {
    folder.write("y_train.csv", labels);
    for (const std::string& path : {folder.path.string(), folder / "X_train.csv"}) {
      const Examples train = read_dataset(path).train;
      EXPECT_THAT(train.columns, ElementsAre("a", "shelf")) << labels;
      EXPECT_MATCH(train.labels.indices, tensor({0, 0, 1})) << labels;
    }
  }
  folder.write("y_train.csv", ",kind\n3,4\n7,4\n5,6\n");
  EXPECT_ERROR(read_dataset(folder.path), "put both files in one order");
  for (const char* one_short : {"kind\n4\n6\n", "label\nb\nc\n"}) {
    folder.write("y_train.csv", one_short);
    EXPECT_ERROR(read_dataset(folder.path), "2 labels for 3 examples");
  }
  folder.write("y_train.csv", "shelf\n0\n1\n1\n");
  EXPECT_ERROR(read_dataset(folder.path), "\"shelf\" looks like these labels too");
  folder.write("y_train.csv", "kind\n4\n4\n6\n6\n6\n");
  EXPECT_ERROR(read_dataset(folder.path), "5 labels for 3 examples");
}

}  // namespace
}  // namespace backtape::data
