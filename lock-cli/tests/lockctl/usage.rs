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
fn name_with_white_space_at_either_end_is_not_taken_and_can_still_be_released() {
    kit(Backend::Sqlite).run(async |kit| {
        let (url, client) = (kit.url(""), kit.client("").await);
        for name in ["deploy\r", "deploy ", " deploy", "deploy\n", "\u{feff}deploy", "deploy\u{a0}"]
        {
            for words in ["run -c true", "acquire --keep-for 1h"] {
                let (code, said) = outcome(lockctl(&url, words, "").arg(name));
                assert!(code == 2 && said.contains("white space"), "{name:?}: {code} {said}");
            }
            let kept = lock_any::Request::new(name).with_keep_for(Duration::from_hours(1));
            let guard = client.acquire(kept.with_timeout(Duration::ZERO)).await.unwrap();
            let release = format!("release --token {}", guard.token());
            guard.release().await.unwrap();
            output_of(lockctl(&url, &release, "").arg(name));
        }
        output_of(lockctl(&url, "run -c true", "").arg("nightly report"));
    });
}

#[test]
fn flags_read_durations_as_urls_do() {
    kit(Backend::Sqlite).run(async |kit| {
        for words in ["acquire a --keep-for", "run a -c true --max-hold", "run a -c true -w"] {
            let (code, said) = outcome(lockctl(&kit.url(""), words, "").arg("10M"));
            assert!(code == 2 && said.contains("minutes or months"), "{words}: {code} {said}");
        }
        output_of(&mut lockctl(&kit.url(""), "run a -w 60\r --max-hold 10MIN\r -c true", ""));
    });
}

fn try_odd_command_lines(count: usize) {
    const WORDS: &str = "run status list release doctor completions bash -n -w -E -s --permits --note --min-hold --token \
                         --json -- a true 0 -1 1e309 nan 256 0.001 1ms 18446744073709551616 9223372036854775807 - -nw0 \
                         --permits=4294967295 --wait=1e18 é🔒 % {a} \x1b[2J --url=zk:// --url=redis://[ --url=memory://";
    let site = Site::shared(Backend::Redis);
    let mut words: Vec<OsString> = WORDS.split_whitespace().map(Into::into).collect();
    words.extend([OsString::new(), OsString::from_vec(vec![0xff]), "x".repeat(5000).into()]);
    let try_some = |seed: u64| {
        let (mut random, url) = (
            fastrand::Rng::with_seed(seed),
            with_defaults(
                &site.url(&format!("namespace=odd-{}-{count}-{seed}", std::process::id())),
            ),
        );
        for _ in 0..count / 4 {
            let mut line = vec![&words[random.usize(..6)]];
            line.extend((0..random.usize(..4)).map(|_| &words[random.usize(..words.len())]));
            let mut command = Command::new(LOCKCTL);
            command
                .env("LOCK_URL", &url)
                .args(&line)
                .args(["a", "--", "true"].iter().filter(|_| line[0] == "run"));
            let (code, said) = outcome(command.stdin(Stdio::null()));
            // 69 is for a wait of a millisecond, if the server is slow just then.
            assert!(
                [0, 1, 2, 69, 126, 127].contains(&code) && !said.contains("panicked"),
                "{line:?}: {code} {said}"
            );
        }
    };
    thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || try_some(seed)))));
}

#[test]
fn odd_command_lines_cause_no_panic() {
    try_odd_command_lines(400);
}

mod long {
    use super::*;

    #[test]
    fn ten_thousand_odd_command_lines_cause_no_panic() {
        try_odd_command_lines(10_000);
    }

    #[test]
    fn doctor_asks_for_a_longer_ttl_on_a_slow_link() {
        kit(Backend::Redis).run(async |kit| {
            let (far, proxy) = kit.proxied();
            proxy.delay(Duration::from_millis(400));
            let report = output_of(&mut lockctl(&far.url(""), "doctor", ""));
            assert!(report.contains("40 round trips: ttl="), "{report}");
        });
    }
}
