/* A directory server that answers only once the file $USERS_GATE exists. For LD_PRELOAD. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pwd.h>
#include <stdlib.h>
#include <unistd.h>

int getpwuid_r(uid_t uid, struct passwd *entry, char *buffer, size_t size, struct passwd **out) {
    while (access(getenv("USERS_GATE"), F_OK)) usleep(10000);
    __typeof__(getpwuid_r) *real = dlsym(RTLD_NEXT, "getpwuid_r");
    return real(uid, entry, buffer, size, out);
}
