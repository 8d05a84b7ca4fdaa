#!/bin/sh
# ssh reaches a jump host through a second ssh, which gets none of the first one's options, and
# so could become a master. It starts that as $SHELL -c "exec ssh ...", and this is its $SHELL.
command=${2#exec }
case ${command%% *} in
ssh | */ssh) set -- "$1" "exec ${command%% *} -o ControlMaster=no ${command#* }" ;;
esac
exec "$ACCMON_USER_SHELL" "$@"
