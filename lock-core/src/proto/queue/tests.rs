//! Each test is a table: an event, and the actions or operations that it must lead to.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::*;
use crate::{
    api::{Error, ErrorKind, Loss, Mode},
    proto::{Change, EntryId, EntryStatus, Op, Outcome, Pause, Position},
};

const TTL: Duration = Duration::from_secs(14);

struct Player {
    queue: LocalQueue,
    session: SessionInfo,
    now: Instant,
    /// The batch that is under way.
    sent: Vec<Op>,
}

/// Plays lines of `event => actions`, where a number is a request and `e0` an entry. `send` asks for
/// the next batch, and `answer` has a word for each of its operations.
fn play(table: &[&str]) -> Player {
    let now = Instant::now();
    let session =
        SessionInfo { lease: Arc::default(), ttl: TTL, client: "h:1".into(), next_id: 0.into() };
    let mut player =
        Player { queue: LocalQueue::new("a".into(), now), session, now, sent: Vec::new() };
    for line in table {
        let (event, expected) = line.split_once("=>").unwrap();
        assert_eq!(player.play(event), expected.trim(), "at {line:?}");
    }
    player
}

impl Player {
    fn play(&mut self, text: &str) -> String {
        let words: Vec<&str> = text.split_whitespace().collect();
        let mut output = Vec::new();
        match words[0] {
            "wait" => self.now += humantime::parse_duration(words[1]).unwrap(),
            "send" => {
                self.sent = self.queue.next_batch(&self.session, 1000, self.now);
                let verb = |op: &Op| format!("{op:?}").split('(').next().unwrap().to_lowercase();
                output.extend(
                    self.sent
                        .iter()
                        .map(|op| format!("{} e{}", verb(op), op.entry().unwrap().id.0)),
                );
            }
            _ => {
                let event = self.event(&words);
                self.queue.step(event, self.now);
            }
        }
        output.extend(self.queue.take_actions().map(|action| describe(&action)));
        output.join(", ")
    }

    fn event(&mut self, words: &[&str]) -> Event {
        let number = |at: usize| words[at].trim_start_matches('e').parse::<u64>().unwrap();
        let request = |kind, may_wait| Event::Requested { request: number(1), kind, may_wait };
        let dedicated = |terms| EntryKind::Dedicated(terms);
        let mode = |mode| dedicated(Terms { mode, ..Terms::default() });
        match words[0] {
            "fair" => request(EntryKind::Fair, true),
            "try" => request(EntryKind::Fair, false),
            "unfair" => request(EntryKind::Unfair, true),
            "shared" => request(mode(Mode::Shared), true),
            "try-permit" => request(mode(Mode::Permit { limit: number(2) as u32 }), false),
            "kept" => request(dedicated(Terms { keep_for: Some(TTL), ..Terms::default() }), true),
            "capped" => request(dedicated(Terms { max_hold: Some(TTL), ..Terms::default() }), true),
            "timeout" => Event::TimedOut(number(1)),
            "cancel" => Event::Cancelled(number(1)),
            "release" => {
                Event::Released { request: number(1), entry: EntryId(number(2)), confirm: true }
            }
            "close" => Event::Closed(Error::new(ErrorKind::Closed, "")),
            "told" => Event::Changed(Change::Granted(vec![EntryId(number(1))])),
            "woken" => Event::Changed(Change::Check(vec![EntryId(number(1))])),
            "revoked" => {
                self.queue.live_entries().for_each(|entry| _ = entry.lease.end(Loss::Revoked));
                Event::Lost(EntryId(number(1)))
            }
            "expired" => Event::SessionEnded,
            "answer" => {
                assert_eq!(self.sent.len(), words.len() - 1);
                let outcomes =
                    self.sent.iter().zip(&words[1..]).map(|(op, word)| self.outcome(op, word));
                Event::Answered(self.sent.clone(), outcomes.collect())
            }
            word => panic!("unknown event {word:?}"),
        }
    }

    fn outcome(&self, op: &Op, word: &str) -> Result<Outcome, Error> {
        let status = match word {
            "granted" => EntryStatus::Granted,
            "waiting" => EntryStatus::Waiting,
            "paused" => EntryStatus::Paused(Pause { until: self.now + TTL, reason: String::new() }),
            "gone" => EntryStatus::Gone,
            "done" => return Ok(Outcome::Done),
            "silence" => return Err(Error::unavailable("")),
            "full" => return Err(Error::new(ErrorKind::Overloaded, "")),
            "denied" => return Err(Error::new(ErrorKind::PermissionDenied, "")),
            word => panic!("unknown outcome {word:?}"),
        };
        Ok(match op {
            Op::Join(entry, _) => Outcome::Joined(Position::new(entry.id.0), status),
            _ => Outcome::Status(status),
        })
    }
}

fn describe(action: &Action) -> String {
    match action {
        Action::Grant { request, token, .. } => format!("grant {request} turn {}", token.turn()),
        Action::Refuse { request, error } => format!("refuse {request} {:?}", error.kind()),
        Action::Confirm { request, outcome: Ok(()) } => format!("confirm {request}"),
        Action::Confirm { request, outcome: Err(e) } => format!("confirm {request} {:?}", e.kind()),
        Action::Remove(leftover, _) => format!("remove {leftover:?}"),
        Action::ReportLoss(loss) => format!("report {loss:?}"),
        Action::ReportRefusedLeave(_) => "report refusal".to_owned(),
    }
}

const ONE_HOLDS: [&str; 3] = ["fair 1 =>", "send => join e0", "answer granted => grant 1 turn 0"];
const ONE_WAITS: [&str; 3] = ["fair 1 =>", "send => join e0", "answer waiting =>"];
const TWO_SHARE: [&str; 4] =
    ["fair 1 =>", "fair 2 =>", "send => join e0", "answer granted => grant 1 turn 0"];

fn play_after(start: &[&str], table: &[&str]) -> LocalQueue {
    play(&[start, table].concat()).queue
}

#[test]
fn release_is_confirmed_once_the_entry_has_left() {
    let table = ["release 1 e0 =>", "send => leave e0", "answer done => confirm 1"];
    assert!(play_after(&ONE_HOLDS, &table).is_finished());
}

#[test]
fn fair_entry_serves_only_those_that_waited_when_it_was_sent() {
    play(&[
        "fair 1              =>",
        "fair 2              =>",
        "send                => join e0",
        "fair 3              =>",
        "answer granted      => grant 1 turn 0",
        "release 1 e0        => grant 2 turn 1",
        "wait 4ms            =>",
        "send                => update e0, join e1",
        "answer done waiting => confirm 1",
        "release 2 e0        =>",
        "send                => leave e0",
    ]);
}

#[test]
fn slow_holder_hands_on_only_after_the_server_has_confirmed_the_entry() {
    let slow = [&TWO_SHARE[..], &["wait 10ms =>", "release 1 e0 =>", "send => update e0"]].concat();
    play_after(&slow, &["answer done => grant 2 turn 1, confirm 1"]);
    play_after(&slow, &["answer gone => confirm 1 Lost", "send => leave e0, join e1"]);
    play_after(
        &slow,
        &["answer full =>", "send => check e0", "answer granted => grant 2 turn 1, confirm 1"],
    );
}

#[test]
fn unfair_entry_serves_latecomers_for_a_while() {
    play(&[
        "unfair 1       =>",
        "send           => join e0",
        "answer granted => grant 1 turn 0",
        "unfair 2       =>",
        "unfair 3       =>",
        "release 1 e0   => grant 2 turn 1, confirm 1",
        "wait 10ms      =>",
        "release 2 e0   =>",
        "send           => leave e0, join e1",
    ]);
}

#[test]
fn entry_behind_another_is_delayed_until_that_leaves_or_for_a_moment() {
    play_after(&ONE_WAITS, &["fair 2 =>", "send =>", "wait 4ms =>", "send => join e1"]);
    play_after(
        &ONE_WAITS,
        &[
            "fair 2       =>",
            "told e0      => grant 1 turn 0",
            "send         =>",
            "release 1 e0 =>",
            "send         => leave e0, join e1",
        ],
    );
    play_after(&ONE_WAITS, &["try 2 =>", "send => join e1"]);
}

#[test]
fn entry_whose_holds_are_brief_leaves_without_an_update() {
    play(&[
        "fair 1         =>",
        "fair 2         =>",
        "send           => join e0",
        "answer granted => grant 1 turn 0",
        "release 1 e0   => grant 2 turn 1",
        "send           =>",
        "release 2 e0   =>",
        "send           => leave e0",
        "answer done    => confirm 1, confirm 2",
    ]);
}

#[test]
fn request_that_cannot_wait_is_refused_once_it_is_withdrawn() {
    let withdrawal = ["send => leave e0", "answer done => refuse 1 Busy"];
    play_after(&["try 1 =>", "send => join e0", "answer waiting =>"], &withdrawal);
    play_after(&[&ONE_WAITS[..], &["timeout 1 =>"]].concat(), &withdrawal);
    play(&["fair 1 =>", "send => join e0", "timeout 1 =>", "answer granted => grant 1 turn 0"]);
}

#[test]
fn request_that_cannot_wait_lets_our_own_entry_leave_first() {
    let table =
        ["cancel 1 =>", "try 2 =>", "send => leave e0", "answer done =>", "send => join e1"];
    play_after(&ONE_WAITS, &table);
}

#[test]
fn request_that_cannot_wait_outlasts_a_pause() {
    play(&[
        "try 1          =>",
        "send           => join e0",
        "answer paused  =>",
        "send           =>",
        "wait 2s        =>",
        "send           => check e0",
        "answer granted => grant 1 turn 0",
    ]);
}

#[test]
fn failure_refuses_the_members_and_spares_the_holder() {
    play(&[
        "fair 1         =>",
        "fair 2         =>",
        "fair 3         =>",
        "send           => join e0",
        "answer granted => grant 1 turn 0",
        "cancel 3       =>",
        "send           => update e0",
        "answer denied  => refuse 2 PermissionDenied",
        "try 4          => refuse 4 Busy",
    ]);
}

#[test]
fn loss_is_reported_only_while_a_guard_is_out() {
    play_after(&ONE_HOLDS, &["expired => report Expired", "send =>"]);
    play_after(&ONE_WAITS, &["expired =>", "send => join e1"]);
}

#[test]
fn grant_that_the_server_takes_back_is_lost() {
    play_after(
        &ONE_HOLDS,
        &["woken e0 =>", "send => check e0", "answer waiting => report Revoked"],
    );
}

#[test]
fn placeholder_is_removed_only_when_no_guard_is_out() {
    play_after(&ONE_HOLDS, &["revoked e0 => report Revoked", "send => leave e0", "answer gone =>"]);
    let table = [
        "release 1 e0 =>",
        "send => leave e0",
        "answer gone => remove Placeholder, confirm 1 Lost",
    ];
    play_after(&ONE_HOLDS, &table);
}

#[test]
fn keep_is_written_before_the_guard_goes_out_and_withdrawn_if_nobody_took_that() {
    play(&[
        "kept 1         =>",
        "send           => join e0",
        "answer granted =>",
        "send           => keep e0",
        "answer done    => grant 1 turn 0",
        "expired        => report Expired, remove Keep",
    ]);
}

#[test]
fn entry_leaves_at_its_maximum_hold() {
    play(&[
        "capped 1       =>",
        "send           => join e0",
        "answer granted => grant 1 turn 0",
        "wait 14s       =>",
        "send           => leave e0, report Expired",
    ]);
}

#[test]
fn unanswered_join_is_withdrawn_again_and_again_for_an_hour() {
    let mut player = play(&["fair 1 =>", "send => join e0", "answer silence =>", "cancel 1 =>"]);
    let (start, mut leaves) = (player.now, 0);
    while let Some(next) = player.queue.next_send() {
        player.now = player.now.max(next);
        assert_eq!([player.play("send"), player.play("answer gone")], ["leave e0", ""]);
        assert!(!player.queue.is_in_use());
        leaves += 1;
    }
    assert!(player.queue.is_finished() && player.now - start >= Duration::from_hours(1));
    assert!((15..30).contains(&leaves), "{leaves}");
}

#[test]
fn leave_that_was_refused_is_repeated_until_it_works() {
    let table = [
        "release 1 e0  =>",
        "send          => leave e0",
        "answer denied => report refusal, confirm 1 PermissionDenied",
        "wait 1s       =>",
        "send          => leave e0",
        "answer done   =>",
    ];
    assert!(play_after(&ONE_HOLDS, &table).is_finished());
}

#[test]
fn closing_refuses_everyone_and_opens_nothing() {
    let table = [
        "fair 2 =>",
        "close => refuse 1 Closed, refuse 2 Closed",
        "send => leave e0",
        "answer done =>",
    ];
    assert!(play_after(&ONE_WAITS, &table).is_finished());
}

#[test]
fn readers_are_in_the_way_of_those_whose_limit_they_reach() {
    play(&[
        "shared 1               =>",
        "shared 2               =>",
        "send                   => join e0, join e1",
        "answer granted granted => grant 1 turn 0, grant 2 turn 0",
        "try 3                  => refuse 3 Busy",
        "try-permit 4 2         => refuse 4 Busy",
        "try-permit 5 3         =>",
    ]);
}

#[test]
fn crowd_moves_up_in_nearly_full_entries_while_the_lock_is_handed_on() {
    let mut player = play(&[]);
    for request in 0..1000 {
        player.play(&format!("fair {request}"));
    }
    assert_eq!(player.play("send"), "join e0");
    player.play("answer granted");
    player.play("wait 1ms");
    let joins_after = |request: &u32| {
        player.play(&format!("release {request} e0"));
        let has_join = player.play("send").contains("join");
        if !has_join {
            player.play("answer done");
        }
        has_join
    };
    // Request 239 then holds the lock, and 16 of the entry's 256 still wait.
    assert_eq!((0..256).find(joins_after), Some(238));
}

#[test]
fn attempt_is_refused_when_a_later_request_takes_its_slot_away() {
    let mut player = play(&[]);
    (0..255).for_each(|request| assert_eq!(player.play(&format!("fair {request}")), ""));
    for (event, expected) in
        [("send", "join e0"), ("answer waiting", ""), ("try 255", ""), ("fair 256", "")]
    {
        assert_eq!(player.play(event), expected, "at {event:?}");
    }
    assert!(!player.queue.is_waiting(255) && player.queue.is_waiting(256));
}

#[test]
fn attempt_waits_only_for_the_releases_that_came_before_it() {
    let mut player = play(&["shared 0 =>", "shared 1 =>", "send => join e0, join e1"]);
    for event in ["answer granted granted", "release 0 0", "try-permit 2 9", "send", "release 1 1"]
    {
        player.play(event);
    }
    player.play("answer done");
    assert_eq!(player.play("send"), "leave e1, join e2");
}

#[test]
fn refusal_goes_out_when_a_full_server_shows_a_pause() {
    let mut player = play(&["fair 0 =>", "fair 1 =>", "send => join e0", "answer waiting =>"]);
    for event in ["timeout 1", "send", "answer full"] {
        player.play(event);
    }
    assert_eq!(player.play("send"), "check e0");
    assert!(player.play("answer paused").contains('1'));
    assert_eq!(player.play("send"), "");
}
