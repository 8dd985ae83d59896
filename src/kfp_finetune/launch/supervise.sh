# Runs a job's command on one node: supervise FOLDER ORPHAN_SECONDS STOP_SECONDS COMMAND...
# It is plain sh because a user's own image need hold nothing else. control.py explains the files.
folder=$1 orphan=$2 grace=$3
shift 3
[ -w "$folder" ] || { echo "User $(id -u) cannot write to $folder. Set fs_group."; exit 126; }
note() { (set -C; echo "$1" >"$folder/stop") 2>/dev/null; }
trap 'asked=1; note terminated' TERM INT
# A shell round the user's program dies at a signal, while the program may still be saving.
others_run() {
  for file in /proc/[0-9]*/stat; do
    { read -r line <"$file"; } 2>/dev/null || continue
    set -- "${line%% *}" ${line##*) }
    [ "$4" = $$ ] && [ "$1" != $$ ] && [ "$2" != Z ] && return 0
  done
  return 1
}

"$@" &
child=$! asked='' last='' quiet=0 waited=0 signalled=''
while kill -0 $child 2>/dev/null || { [ -n "$signalled" ] && others_run; }; do
  sleep 1 &
  wait $!
  # On a laptop, the job ends with the step that started it, however that ends.
  kill -0 "${KFP_FINETUNE_STEP:-$$}" 2>/dev/null || kill -KILL 0
  beat=$(cat "$folder/heartbeat" 2>/dev/null)
  if [ "$beat" = "$last" ]; then quiet=$((quiet + 1)); else last=$beat quiet=0; fi
  if [ $quiet -ge "$orphan" ] && [ -z "$asked" ]; then
    echo "No step has followed this job for $orphan seconds; stopping."
    asked=1
    note abandoned
  fi
  [ -e "$folder/stop" ] && asked=1
  [ -n "$asked" ] || continue
  # Launchers kill their ranks soon after a signal, so ranks that watch the folder get none.
  if [ -z "$signalled" ] && [ ! -e "$folder/watching" ]; then
    signalled=1
    kill -TERM 0
  fi
  waited=$((waited + 1))
  [ $waited -le "$grace" ] || kill -KILL 0
done

wait $child
status=$?
# A command that was told to stop has not finished its work, whatever it exits with.
[ -n "$asked" ] && exit "${KFP_FINETUNE_STOPPED_STATUS:-143}"
[ $status -eq 0 ] || note "exit $status ${HOSTNAME:-$(uname -n)}"
exit $status
