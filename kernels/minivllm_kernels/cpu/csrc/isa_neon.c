/* All kernels for 64-bit Arm. */
#ifdef __aarch64__
#include <arm_neon.h>

#include "neon.h"
#include "kernels.h"
const struct isa isa_neon = {"neon", LANES, ALL_KERNELS()};
#endif
