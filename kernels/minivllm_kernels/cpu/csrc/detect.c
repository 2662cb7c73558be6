/* Finds the instruction sets that this processor has. */
#include "dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>

static int detect_native(struct isa usable[MAX_ISAS]) {
    unsigned eax = 0, edx = 0, unused;
    __get_cpuid_count(7, 0, &unused, &unused, &unused, &edx);
    __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused);
    int count = 0;
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        int has_vnni = __builtin_cpu_supports("avx512vnni");
#ifdef HAS_AVX512_BF16
        if (has_vnni && __builtin_cpu_supports("avx512bf16")) {
#ifdef HAS_AMX
            const unsigned amx = 1 << 22 | 1 << 24 | 1 << 25; /* AMX-BF16, AMX-TILE and AMX-INT8 */
            if ((edx & amx) == amx) {
                usable[count++] = extend(&isa_avx512_bf16, &ext_amx_bf16);
                usable[count++] = extend(&isa_avx512, &ext_amx_int8);
            }
#endif
            usable[count++] = isa_avx512_bf16;
        }
#endif
        if (has_vnni) usable[count++] = extend(&isa_avx512, &ext_avx512_vnni);
        usable[count++] = isa_avx512;
    }
    /* Every processor with AVX2 and FMA has F16C too, which not every compiler can test for. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifdef HAS_AVX_VNNI
        if (eax & 1 << 4) usable[count++] = extend(&isa_avx2, &ext_avx2_vnni);
#endif
        usable[count++] = isa_avx2;
    }
    return count;
}

#elif defined(__aarch64__)
#ifdef __linux__
#include <sys/auxv.h>
#endif

static int detect_native(struct isa usable[MAX_ISAS]) {
    int count = 0;
#if defined(__linux__)
    int has_dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
    int has_dot = 1;
#else
    int has_dot = 0;
#endif
#ifdef HAS_ARM_MMLA
    const unsigned long i8mm = 1 << 13, bf16 = 1 << 14; /* Older headers lack HWCAP2_I8MM and HWCAP2_BF16. */
    if (has_dot && getauxval(AT_HWCAP2) & i8mm) {
        if (getauxval(AT_HWCAP2) & bf16) usable[count++] = isa_neon_bf16;
        usable[count++] = extend(&isa_neon, &ext_neon_i8mm);
    }
#endif
    if (has_dot) usable[count++] = extend(&isa_neon, &ext_neon_dot);
    usable[count++] = isa_neon;
    return count;
}

#else
static int detect_native(struct isa usable[MAX_ISAS]) { return 0; }
#endif

int detect_isas(struct isa usable[MAX_ISAS]) {
    int count = detect_native(usable);
    usable[count] = isa_portable;
    return count + 1;
}
