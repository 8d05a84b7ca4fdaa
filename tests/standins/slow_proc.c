/* Opening $PROC_FILE blocks for as long as the file $PROC_GATE is absent. For LD_PRELOAD. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int open64(const char *path, int flags, int mode) {
    if (!strcmp(path, getenv("PROC_FILE")))
        while (access(getenv("PROC_GATE"), F_OK)) usleep(10000);
    int (*real)(const char *, int, int) = dlsym(RTLD_NEXT, "open64");
    return real(path, flags, mode);
}
