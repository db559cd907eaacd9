#include "apps/mnist/commands.h"

int main(int argc, char** argv) { return backtape::mnist::run(argc, argv); }
