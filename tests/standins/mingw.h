/* What nvml.c and cuda_start.c use of Linux, for MinGW. */
#include <direct.h>
#include <io.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <windows.h>

#define O_CLOEXEC O_BINARY
#define CLOCK_BOOTTIME CLOCK_MONOTONIC
#define mkdir(path, mode) _mkdir(path)
#define pause() Sleep(1000)
#define kill(pid, number) 0
#define hold_at_exit(milliseconds) 0
#define dprintf(file, ...) do { char line[256]; write(file, line, snprintf(line, sizeof line, __VA_ARGS__)); } while (0)
#define stpcpy(to, from) copy_to_end(to, from)

static inline char *copy_to_end(char *to, const char *from) { return strcpy(to, from) + strlen(from); }

static inline char *strchrnul(const char *text, int c) { return strchr(text, c) ?: strchr(text, 0); }

static inline char *strsep(char **rest, const char *separators) {
    char *start = *rest, *end = start ? strpbrk(start, separators) : NULL;
    if (end) *end++ = 0;
    *rest = end;
    return start;
}

/* The C library's own gives no inode, and only whole seconds. */
struct exact_stat { DWORD st_ino, st_size; FILETIME st_mtim; };
static inline int exact_fstat(int file, struct exact_stat *out) {
    BY_HANDLE_FILE_INFORMATION found;
    if (!GetFileInformationByHandle((HANDLE)_get_osfhandle(file), &found)) return -1;
    *out = (struct exact_stat){found.nFileIndexLow, found.nFileSizeLow, found.ftLastWriteTime};
    return 0;
}
#undef stat
#undef fstat
#define stat exact_stat
#define fstat exact_fstat
