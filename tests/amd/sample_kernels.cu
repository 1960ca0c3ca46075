/* The kernels for one arithmetic and one width. That shows what a target does with them in a tenth of the time. */
#include "abi/arguments.h"

#undef FOR_EACH_ARITHMETIC
#define FOR_EACH_ARITHMETIC(X) X(bfloat16, InPairs<Bfloat16>)
#undef FOR_EACH_QUICK
#define FOR_EACH_QUICK(X) X(bfloat16, InPairs<Bfloat16>, 8)

#include "kernels/kernels.cu" // NOLINT(bugprone-suspicious-include)
