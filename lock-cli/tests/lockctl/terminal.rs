//! `run` in an interactive shell.

use super::*;

#[test]
fn command_keeps_the_terminal() {
    kit(Backend::Redis).run(async |kit| {
        let (client, folder) = (kit.client("").await, tempfile::tempdir().unwrap());
        let tmux = |words: &[&str]| {
            let mut tmux = Command::new("tmux");
            tmux.args(["-f", "/dev/null", "-S"]).arg(folder.path().join("socket")).args(words);
            tmux.env("LOCK_URL", kit.url("")).env("L", LOCKCTL);
            tmux
        };
        let _server = Process::start(tmux(&["-D"]).stdin(Stdio::null()));
        eventually("tmux listens", async || folder.path().join("socket").exists()).await;
        output_of(&mut tmux(&["new-session", "-d", "-x", "150", "-y", "100", "bash --norc"]));
        let keys = async |keys: &[&str], then_shown: &str| {
            output_of(tmux(&["send-keys"]).args(keys));
            eventually(then_shown, async || {
                output_of(&mut tmux(&["capture-pane", "-p"])).contains(then_shown)
            })
            .await;
        };

        let holder =
            client.acquire(lock_any::Request::new("a").with_metadata("deploy")).await.unwrap();
        keys(
            &["sh -c '$L run a -- sed -u s/^/got:/; exit 9'", "Enter"],
            "waiting for a: 1 waiting, held by",
        )
        .await;
        holder.release().await.unwrap();
        keys(&["one", "Enter"], "got:one").await;
        // Ctrl-C ends the calling script too.
        keys(&["C-c"], "^C").await;
        shows(&client, "a", Some(0), 0).await;
        keys(&["echo status:$?", "Enter"], "status:130").await;
        let killed = "$L run a -- sh -c 'stty -echo; kill -9 $$'; \
                      echo modes: $(stty -a | grep -o '.echo ').";
        keys(&[killed, "Enter"], "modes: echo .").await;
        let piped = "$L run a -- sh -c 'echo in:$LOCK_NAME; exec sed -u s/^/got:/' | cat";
        keys(&[piped, "Enter"], "in:a").await;
        keys(&["piped", "Enter"], "got:piped").await;
        keys(&["C-z"], "Stopped").await;
        keys(&["echo fg:$((1+1)); fg", "Enter"], "fg:2").await;
        keys(&["back", "Enter"], "got:back").await;
        keys(&["C-d"], "").await;
        shows(&client, "a", Some(0), 0).await;
        keys(
            &["PS1='inside:$LOCK_NAME ' $L run a -- bash --norc; echo status:$?", "Enter"],
            "inside:a",
        )
        .await;
        keys(&["exit 5", "Enter"], "status:5").await;
    });
}
