// Usage: math_error ISA STEP
#include <string>

#include "core/cpu/isa.h"
#include "core/cpu/threads.h"
#include "math_error.h"

int main(int count, char** arguments) {
  if (count != 3 || !paddle_ext::select_isa(arguments[1])) return 2;
  paddle_ext::set_num_threads(2);
  paddle_ext::run(paddle_ext::MeasureError{std::stoul(arguments[2])});
}
