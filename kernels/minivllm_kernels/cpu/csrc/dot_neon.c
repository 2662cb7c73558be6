/* The int8 kernels for Arm with the dot-product extension. */
#ifdef __aarch64__
#include <arm_neon.h>

#define HAS_DOTPROD
#include "neon.h"
#include "matmul_blocks.h"
const struct isa ext_neon_dot = {"neon_dot", LANES, {INT8_KERNELS}};
#endif
