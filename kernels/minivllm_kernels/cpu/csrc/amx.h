/* Intel's AMX: eight tile registers of 16 rows by 64 bytes, and the few instructions that we use on them.
 * tests/kernels/amx_model.h implements the same names in plain C, so that any processor can test the kernels.
 *
 * This is assembly with a memory clobber, because GCC 12's intrinsics declare less memory than they touch.
 */
#pragma once
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Until Linux has granted the process this state, a tile instruction is a SIGILL. Returns 0 if it has. */
static inline long amx_request_permission(void) {
    enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    return syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA);
}

#define amx_configure(config) __asm__ volatile("ldtilecfg (%0)" ::"r"(config) : "memory")
#define amx_release() __asm__ volatile("tilerelease" ::: "memory")
#define amx_zero(t) __asm__ volatile("tilezero %%tmm%c0" ::"i"(t))
#define amx_load(t, from, stride) \
    __asm__ volatile("tileloadd (%1,%2,1), %%tmm%c0" ::"i"(t), "r"(from), "r"((int64_t)(stride)) : "memory")
#define amx_store(t, to, stride) \
    __asm__ volatile("tilestored %%tmm%c0, (%1,%2,1)" ::"i"(t), "r"(to), "r"((int64_t)(stride)) : "memory")

/* c += a b. An item of a or b is a pair of bfloat16, or four bytes: signed in a, and unsigned in b. */
#define amx_dot_bf16(c, a, b) __asm__ volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(c), "i"(a), "i"(b))
#define amx_dot_int8(c, a, b) __asm__ volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(c), "i"(a), "i"(b))
