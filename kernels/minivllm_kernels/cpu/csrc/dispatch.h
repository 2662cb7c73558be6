/* Detects this processor's instruction sets, and runs a program of jobs on one of them. */
#pragma once
#include <stddef.h>

#include "jobs.h"

#define MAX_ISAS 8

/* Seconds on the clock of Python's time.perf_counter. `launched` is when the program began. */
struct timing {
    double kernel, launched, start, end;
};

/* Fills `usable`, newest first, and returns how many there are. AMX needs CHECK_AMX before any other kernel. */
int detect_isas(struct isa usable[MAX_ISAS]);

struct isa extend(const struct isa *base, const struct isa *extension);

/* A program is jobs end to end, each after its kernel's number as an int64_t.
 * Returns the number of jobs, or -1 if the program does not match the compiled structs. */
int64_t count_jobs(const char *program, size_t bytes);

/* Returns 0, or -1 if threads or memory could not be allocated. `timings` may be NULL. */
int run_program(const struct isa *isa, int threads, const char *program, int64_t num_jobs, struct timing *timings);
