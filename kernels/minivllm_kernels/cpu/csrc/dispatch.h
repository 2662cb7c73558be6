/* Which instruction sets this processor has, and how a program of jobs is run on one. */
#pragma once
#include <stddef.h>

#include "jobs.h"

#define MAX_ISAS 6

/* Times are those of Python's time.perf_counter. All the jobs of a program share their launch. */
struct timing {
    double kernel, launched, start, end;
};

/* Fills `usable`, fastest first, and returns how many there are. */
int find_usable(const struct isa *usable[MAX_ISAS]);

/* A program is jobs end to end, each after its kernel's number as an int64_t.
 * Returns how many it holds, or -1 if it does not fit the compiled structs. */
int64_t count_jobs(const char *program, size_t bytes);

/* Returns 0, or -1 when threads or memory could not be had. `timings` may be NULL. */
int run_program(const struct isa *isa, int threads, const char *program, int64_t jobs, struct timing *timings);
