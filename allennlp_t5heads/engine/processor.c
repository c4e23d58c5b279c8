/* What this processor can run, and the sizes that this build lays its buffers out with. */
#include "engine.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

/* Only the portable build is asked, as it is safe to load anywhere. */
EXPORT int t5_can_run(const char *kernels) {
#if defined(__x86_64__)
    if (!strcmp(kernels, "avx2"))
        return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (!strcmp(kernels, "avx512"))
        return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
               __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
#elif defined(__aarch64__) && defined(__linux__)
    if (!strcmp(kernels, "neon"))
        return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__aarch64__) && defined(__APPLE__)
    if (!strcmp(kernels, "neon"))
        return 1;
#endif
    return !strcmp(kernels, "portable");
}

EXPORT const int64_t t5_sizes[] = {PAGE, STRETCH, KEYS, LOGIT_BLOCK, PANEL, BYTE_BITS, BYTE_OFFSET};
