/* A program that does nothing, to be copied under names such as dwm.exe.
 *
 * With --service it is a Windows service. With --start COMMAND it first starts that in its own
 * working folder, and prints its pid.
 */
#include <stdio.h>
#include <string.h>
#include <windows.h>

static void WINAPI on_order(DWORD order) {
    if (order == SERVICE_CONTROL_STOP) ExitProcess(0);
}

static void WINAPI serve(DWORD count, char **words) {
    SERVICE_STATUS status = {SERVICE_WIN32_OWN_PROCESS, SERVICE_RUNNING, SERVICE_ACCEPT_STOP};
    SetServiceStatus(RegisterServiceCtrlHandlerA(words[0], on_order), &status);
}

int main(int count, char **words) {
    if (count > 1 && !strcmp(words[1], "--service"))
        return !StartServiceCtrlDispatcherA((SERVICE_TABLE_ENTRYA[]){{"", serve}, {0}});
    if (count > 2 && !strcmp(words[1], "--start")) {
        PROCESS_INFORMATION child;
        STARTUPINFOA how = {sizeof how};
        if (!CreateProcessA(NULL, words[2], NULL, NULL, FALSE, 0, NULL, NULL, &how, &child)) return 1;
        printf("%lu\n", child.dwProcessId);
        fflush(stdout);
    }
    Sleep(600000);
}
