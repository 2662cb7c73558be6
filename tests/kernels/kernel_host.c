/* Runs one job at a time on copies of its buffers, for a sanitizer or an emulator.
 *
 * A request is int64s: the instruction set, threads, the program's bytes and the buffers' count;
 * the program; then for each buffer where its address goes, its bytes, and its content.
 * An offset past the end of the program is in the first buffer, which is then a table of addresses.
 * The reply is each buffer's content. Each gets a block of its exact size, so overruns are caught.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "dispatch.h"

static void *receive(void *to, size_t bytes) {
    if (fread(to, 1, bytes, stdin) != bytes) exit(0);
    return to;
}

static int64_t number(void) {
    int64_t value;
    return *(int64_t *)receive(&value, sizeof value);
}

int main(void) {
    struct isa usable[MAX_ISAS];
    int count = detect_isas(usable);
    for (int i = 0; i < count; i++) printf("%s:%d%c", usable[i].name, usable[i].lanes, i + 1 < count ? ' ' : '\n');
    for (;; ) {
        fflush(stdout);
        int64_t isa = number(), threads = number(), bytes = number(), buffers = number(), sizes[32];
        char *program = receive(malloc(bytes), bytes), *copies[32];
        for (int i = 0; i < buffers; i++) {
            int64_t offset = number();
            sizes[i] = number();
            copies[i] = receive(malloc(sizes[i]), sizes[i]);
            memcpy(offset < bytes ? program + offset : copies[0] + offset - bytes, &copies[i], sizeof copies[i]);
        }
        if (run_program(&usable[isa], threads, program, count_jobs(program, bytes), NULL)) return 1;
        for (int i = 0; i < buffers; i++) fwrite(copies[i], 1, sizes[i], stdout), free(copies[i]);
        free(program);
    }
}
