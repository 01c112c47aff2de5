//! Bad command lines and URLs, and what `doctor` advises.

use super::*;

#[test]
fn lock_that_would_exclude_nobody_is_refused() {
    for url in ["", " MEMORY://?ttl=3s"] {
        let (code, said) = outcome(&mut lockctl(url, "run a", "echo ran"));
        assert!(code == 2 && said.contains("exclude nobody"), "{said}");
    }
    let unused = Port::reserve();
    let url = format!("redis://app:s3cret@{}", unused.address());
    let (code, said) = outcome(&mut lockctl(&url, "run a", "echo ran"));
    assert!(code == 69 && said.contains("refused"), "{said}");
    assert!(!(said + &output_of(&mut lockctl(&url, "--help", ""))).contains("s3cret"));
    assert!(output_of(&mut lockctl("", "completions bash", "")).contains("--min-hold"));
}

#[test]
fn doctor_asks_for_a_ttl_of_forty_round_trips() {
    kit(Backend::Redis).run(async |kit| {
        let (far, proxy) = kit.proxied();
        proxy.delay(Duration::from_millis(40));
        let report = output_of(&mut lockctl(&far.url("ttl=3s"), "doctor", ""));
        let advice = report.split_once("40 round trips: ttl=").expect(&report).1;
        let seconds: u64 = advice.split('s').next().unwrap().parse().unwrap();
        assert!(seconds >= 4, "{report}");
        let report = output_of(&mut lockctl(&far.url("ttl=30s"), "doctor", ""));
        assert!(!report.contains("round trips"), "{report}");
    });
}

#[test]
fn ten_thousand_odd_command_lines_cause_no_panic() {
    const WORDS: &str = "run status list release doctor completions bash -n -w -E -s --permits --note --min-hold --token \
                         --json -- a true 0 -1 1e309 nan 256 0.001 1ms 18446744073709551616 9223372036854775807 - -nw0 \
                         --permits=4294967295 --wait=1e18 é🔒 % {a} \x1b[2J --url=zk:// --url=redis://[ --url=memory://";
    let site = Site::shared(Backend::Redis);
    let mut words: Vec<OsString> = WORDS.split_whitespace().map(Into::into).collect();
    words.extend([OsString::new(), OsString::from_vec(vec![0xff]), "x".repeat(5000).into()]);
    let try_some = |seed: u64| {
        let (mut random, url) = (
            fastrand::Rng::with_seed(seed),
            site.url(&format!("namespace=odd-{}-{seed}", std::process::id())),
        );
        for _ in 0..2500 {
            let mut line = vec![&words[random.usize(..6)]];
            line.extend((0..random.usize(..4)).map(|_| &words[random.usize(..words.len())]));
            let mut command = Command::new(LOCKCTL);
            command
                .env("LOCK_URL", &url)
                .args(&line)
                .args(["a", "--", "true"].iter().filter(|_| line[0] == "run"));
            let (code, said) = outcome(command.stdin(Stdio::null()));
            assert!(
                [0, 1, 2, 126, 127].contains(&code) && !said.contains("panicked"),
                "{line:?}: {code} {said}"
            );
        }
    };
    thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || try_some(seed)))));
}
