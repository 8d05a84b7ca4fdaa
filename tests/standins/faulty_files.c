/* For LD_PRELOAD. Each file that is opened under $FAULTY_ROOT is noted in $FAULTY_LOG, with the time.
 * Beside a file, NAME.errno holds the error that opening it gives, and NAME.blocks makes that wait
 * for as long as it exists. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

int open64(const char *path, int flags, ...) {
    int (*real)(const char *, int, ...) = dlsym(RTLD_NEXT, "open64");
    const char *root = getenv("FAULTY_ROOT");
    if (root && !strncmp(path, root, strlen(root))) {
        char beside[4200], number[16] = "";
        struct timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        int file = real(getenv("FAULTY_LOG"), O_WRONLY | O_APPEND | O_CREAT, 0666);
        dprintf(file, "%ld.%09ld %s\n", (long)now.tv_sec, now.tv_nsec, path);
        close(file);
        snprintf(beside, sizeof beside, "%s.blocks", path);
        while (!access(beside, F_OK)) usleep(10000);
        snprintf(beside, sizeof beside, "%s.errno", path);
        if ((file = real(beside, O_RDONLY)) >= 0) {
            int length = read(file, number, sizeof number - 1);
            close(file);
            errno = length > 0 ? atoi(number) : EIO;
            return -1;
        }
    }
    return real(path, flags, 0666);
}
