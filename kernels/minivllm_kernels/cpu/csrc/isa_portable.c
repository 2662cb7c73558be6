/* All kernels for any processor. The compiler maps vectors of 4 floats onto its baseline instructions. */
#define LANES 4
#define MATMUL_ROWS 4
#define INT8_ROWS 4
#define ATTENTION_ROWS 4
#define ATTENTION_VECTORS 2
#define SCALAR_LOAD_PARTIAL
#include "vector.h"
#include "portable.h"
#include "kernels.h"
const struct isa isa_portable = {"portable", LANES, ALL_KERNELS()};
