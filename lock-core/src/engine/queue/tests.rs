//! Each test is a table: an event, and the actions that it must lead to.

use std::time::Duration;

use tokio::time::Instant;

use super::*;
use crate::{Error, Loss, Mode, Token};

/// Plays lines of `event => actions`, where a number is a request and `e0` an entry.
fn play(table: &[&str]) -> LocalQueue {
    let (mut queue, mut now) = (LocalQueue::default(), Instant::now());
    for line in table {
        let (event, expected) = line.split_once("=>").unwrap();
        if event.trim() == "10 ms pass" {
            now += Duration::from_millis(10);
            continue;
        }
        let event = parse(event, &queue);
        let actions: Vec<String> = queue.step(event, now).map(|action| describe(&action)).collect();
        assert_eq!(actions.join(", "), expected.trim(), "at {line:?}");
    }
    queue
}

fn parse(text: &str, queue: &LocalQueue) -> Event {
    let words: Vec<&str> = text.split_whitespace().collect();
    let number = |at: usize| words[at].trim_start_matches('e').parse::<u64>().unwrap();
    let request = |kind, may_wait| Event::Requested { request: number(1), kind, may_wait };
    match words[0] {
        "fair" => request(EntryKind::Fair, true),
        "try" => request(EntryKind::Fair, false),
        "unfair" => request(EntryKind::Unfair, true),
        "shared" => request(EntryKind::Solo(Solo { mode: Mode::Shared, ..Solo::default() }), true),
        "timeout" => Event::TimedOut(number(1)),
        "cancel" => Event::Cancelled(number(1)),
        "release" => Event::Released { request: number(1), entry: number(2), confirm: true },
        "close" => Event::Closed(Error::new(crate::ErrorKind::Closed, "")),
        "send" => Event::Sending(number(1)),
        "blocked" => Event::Blocked(number(1)),
        "granted" => {
            Event::Granted { entry: number(1), first_token: Token::first_of(number(1)).unwrap() }
        }
        "amended" => match queue.next_step(number(1)) {
            NextStep::Amend(amendment) => Event::Amended { entry: number(1), amendment },
            step => panic!("{text:?} while the next step is {step:?}"),
        },
        "failed" => Event::Failed { entry: number(1), error: Error::invalid("") },
        "expired" => Event::Ended { entry: number(1), loss: Loss::Expired },
        "revoked" => Event::Ended { entry: number(1), loss: Loss::Revoked },
        "left" => Event::Left { entry: number(1), outcome: Ok(()) },
        word => panic!("unknown event {word:?}"),
    }
}

fn describe(action: &Action) -> String {
    match action {
        Action::Start { entry, batch_delay: false, .. } => format!("start e{entry}"),
        Action::Start { entry, .. } => format!("start e{entry} after a delay"),
        Action::Wake(entry) => format!("wake e{entry}"),
        Action::Grant { request, token, .. } => format!("grant {request} turn {}", token.turn()),
        Action::Refuse { request, error } => format!("refuse {request} {:?}", error.kind()),
        Action::Confirm { request, outcome: Ok(()) } => format!("confirm {request}"),
        Action::Confirm { request, outcome: Err(e) } => format!("confirm {request} {:?}", e.kind()),
        Action::ReportLoss(loss) => format!("report {loss:?}"),
    }
}

#[test]
fn release_is_confirmed_once_the_entry_has_left() {
    let queue = play(&[
        "fair 1       => start e0",
        "send e0      =>",
        "granted e0   => grant 1 turn 0",
        "release 1 e0 => wake e0",
        "left e0      => confirm 1",
    ]);
    assert!(queue.is_unused());
}

#[test]
fn fair_entry_serves_only_those_that_waited_when_it_was_sent() {
    play(&[
        "fair 1       => start e0",
        "fair 2       =>",
        "send e0      =>",
        "fair 3       =>",
        "granted e0   => grant 1 turn 0, start e1",
        "release 1 e0 => grant 2 turn 1, wake e0",
        "amended e0   => confirm 1",
        "release 2 e0 => wake e0",
    ]);
}

#[test]
fn slow_holder_hands_on_only_after_the_server_has_confirmed_the_entry() {
    play(&[
        "fair 1       => start e0",
        "fair 2       =>",
        "send e0      =>",
        "granted e0   => grant 1 turn 0",
        "10 ms pass   =>",
        "release 1 e0 => wake e0",
        "amended e0   => grant 2 turn 1, confirm 1",
    ]);
}

#[test]
fn revoked_entry_fails_its_release_and_its_members_queue_again() {
    play(&[
        "fair 1       => start e0",
        "fair 2       =>",
        "send e0      =>",
        "granted e0   => grant 1 turn 0",
        "10 ms pass   =>",
        "release 1 e0 => wake e0",
        "revoked e0   => confirm 1 Lost, wake e0, start e1",
    ]);
}

#[test]
fn unfair_entry_serves_latecomers_for_a_while() {
    play(&[
        "unfair 1     => start e0",
        "granted e0   => grant 1 turn 0",
        "unfair 2     =>",
        "unfair 3     =>",
        "release 1 e0 => grant 2 turn 1, confirm 1",
        "10 ms pass   =>",
        "release 2 e0 => wake e0, start e1",
    ]);
}

#[test]
fn entry_behind_a_blocked_one_is_delayed_until_that_is_granted() {
    play(&[
        "fair 1     => start e0",
        "blocked e0 =>",
        "fair 2     => start e1 after a delay",
        "granted e0 => grant 1 turn 0, wake e1",
    ]);
}

#[test]
fn request_that_cannot_wait_is_refused_once_it_is_withdrawn() {
    play(&["try 1 => start e0", "blocked e0 => wake e0", "left e0 => refuse 1 Busy"]);
    play(&[
        "fair 1 => start e0",
        "blocked e0 =>",
        "timeout 1 => wake e0",
        "left e0 => refuse 1 Busy",
    ]);
    play(&["fair 1 => start e0", "timeout 1 =>", "granted e0 => grant 1 turn 0"]);
}

#[test]
fn request_that_cannot_wait_lets_our_own_entry_leave_first() {
    play(&["fair 1 => start e0", "cancel 1 => wake e0", "try 2 =>", "left e0 => start e1"]);
}

#[test]
fn failure_refuses_the_members_and_spares_the_holder() {
    let queue = play(&[
        "fair 1     => start e0",
        "fair 2     =>",
        "send e0    =>",
        "granted e0 => grant 1 turn 0",
        "failed e0  => refuse 2 InvalidInput, wake e0",
    ]);
    assert_eq!(queue.holders_in_the_way(Mode::Shared), Some(vec![0]));
}

#[test]
fn loss_is_reported_only_while_a_guard_is_out() {
    play(&[
        "fair 1 => start e0",
        "granted e0 => grant 1 turn 0",
        "expired e0 => report Expired, wake e0",
    ]);
    play(&["fair 1 => start e0", "expired e0 => wake e0, start e1"]);
}

#[test]
fn closing_refuses_everyone_and_opens_nothing() {
    let table = ["fair 1 => start e0", "close => wake e0, refuse 1 Closed", "left e0 =>"];
    assert!(play(&table).is_unused());
}

#[test]
fn readers_are_in_the_way_of_those_whose_limit_they_reach() {
    let queue = play(&[
        "shared 1   => start e0",
        "shared 2   => start e1",
        "shared 3   => start e2",
        "granted e0 => grant 1 turn 0",
        "granted e1 => grant 2 turn 0",
    ]);
    let modes =
        [Mode::Exclusive, Mode::Permit { limit: 2 }, Mode::Permit { limit: 3 }, Mode::Shared];
    let in_the_way = modes.map(|mode| queue.holders_in_the_way(mode));
    assert_eq!(in_the_way, [Some(vec![0]), Some(vec![0, 1]), None, None]);
}

#[test]
fn crowd_moves_up_in_nearly_full_entries_while_the_lock_is_handed_on() {
    let (mut queue, now) = (LocalQueue::default(), Instant::now());
    let mut starts_an_entry = |line: String| {
        let event = parse(&line, &queue);
        queue.step(event, now).any(|action| matches!(action, Action::Start { .. }))
    };
    for request in 0..1000 {
        starts_an_entry(format!("fair {request}"));
    }
    for line in ["send e0", "granted e0"] {
        assert!(!starts_an_entry(line.to_owned()));
    }
    // Request 239 then holds the lock, and 16 of the entry's 256 still wait.
    assert_eq!(
        (0..256).find(|request| starts_an_entry(format!("release {request} e0"))),
        Some(238)
    );
}
