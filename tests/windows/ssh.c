/* A stand-in ssh.exe. Wine cannot run a Linux program, so relay.py runs the real ssh for it.
 *
 * It sends its arguments to the port in %FAKE_SSH_PORT%. Back come frames: a byte that is 1 for
 * stdout, 2 for stderr or 0 for the exit status, a length of four bytes, and that many more.
 * It behaves as Windows' own does with a config that was copied from Linux, and has a ControlPath.
 */
#include <fcntl.h>
#include <io.h>
#include <stdio.h>
#include <string.h>
#include <winsock2.h>

static int take(SOCKET relay, void *into, int size) { return recv(relay, into, size, MSG_WAITALL) == size; }

int main(int count, char **words) {
    int shares = 1;
    for (int n = 1; n < count; n++) shares &= !!strcasecmp(words[n], "ControlPath=none");
    if (shares) return fputs("getsockname failed: Not a socket\n", stderr), 255;

    WSAStartup(MAKEWORD(2, 2), &(WSADATA){0});
    SOCKET relay = socket(AF_INET, SOCK_STREAM, 0);
    struct sockaddr_in address = {AF_INET, htons(atoi(getenv("FAKE_SSH_PORT")))};
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    if (connect(relay, (struct sockaddr *)&address, sizeof address)) return 255;
    for (int n = 1; n < count; n++) send(relay, words[n], strlen(words[n]) + 1, 0);
    send(relay, "", 1, 0);

    static char data[1 << 16];
    char stream;
    _setmode(1, _O_BINARY);
    for (int size; take(relay, &stream, 1) && take(relay, &size, 4) && take(relay, data, size);) {
        if (!stream) return (unsigned char)data[0];
        _write(stream, data, size);
    }
    return 255;
}
