//! A lock server of the simplest kind, which stands in for the real one that a driver would have.
//!
//! It is not for real use: a restart forgets every entry, while holders still trust their guards.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant, UNIX_EPOCH},
};

use futures_util::StreamExt;
use lock_core::driver::{rule, util::label};
use tarpc::{
    context::Context,
    serde_transport::Transport,
    server::{BaseChannel, Channel},
    tokio_serde::formats::Json,
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Notify,
    time::interval,
};

use crate::protocol::{Action, Reply, Row, Toy};

/// Serves the clients that know `secret`, for ever.
pub async fn serve(listener: TcpListener, secret: &str) {
    // The clock keeps sequences rising across a restart.
    let sequence = UNIX_EPOCH.elapsed().unwrap().as_micros() as u64;
    let state = State { secret: secret.to_owned(), sequence, ..State::default() };
    let state = Arc::new(Mutex::new(state));
    let mut ticks = interval(Duration::from_millis(20));
    loop {
        tokio::select! {
            Ok((client, _)) = listener.accept() => drop(tokio::spawn(talk(client, state.clone()))),
            _ = ticks.tick() => state.lock().unwrap().expire(),
        }
    }
}

async fn talk(client: TcpStream, state: Arc<Mutex<State>>) {
    let _ = client.set_nodelay(true);
    let channel = BaseChannel::with_defaults(Transport::from((client, Json::default())));
    channel.execute(Server(state).serve()).for_each(async |call| drop(tokio::spawn(call))).await;
}

#[derive(Clone)]
struct Server(Arc<Mutex<State>>);

impl Toy for Server {
    async fn run(self, _: Context, session: u64, action: Action) -> Reply {
        let Action::Wait(key, version) = action else {
            return self.0.lock().unwrap().run(session, action);
        };
        wait(&self.0, &key, version).await;
        Reply::Rows(Vec::new(), version)
    }
}

async fn wait(state: &Mutex<State>, key: &str, version: u64) {
    let changed = state.lock().unwrap().changed.clone();
    loop {
        // Made before the look, so that it hears of a change just after it.
        let next_change = changed.notified();
        if state.lock().unwrap().versions.get(key).is_some_and(|last| *last > version) {
            return;
        }
        next_change.await;
    }
}

#[derive(Default)]
struct State {
    secret: String,
    /// Each session's TTL, and when it was last renewed.
    sessions: HashMap<u64, (Duration, Instant)>,
    /// In the order of their sequences.
    rows: Vec<Row>,
    /// Numbers both entries and versions.
    sequence: u64,
    /// When the holders of each queue have last changed.
    versions: HashMap<String, u64>,
    changed: Arc<Notify>,
}

impl State {
    fn run(&mut self, session: u64, action: Action) -> Reply {
        if let Action::Open(ttl, secret) = &action {
            if *secret != self.secret {
                return Reply::WrongSecret;
            }
            self.sessions.insert(session, (*ttl, Instant::now()));
        }
        let Some((_, renewed)) = self.sessions.get_mut(&session) else {
            return Reply::NoSuchSession;
        };
        let rows = match action {
            Action::Open(..) | Action::Wait(..) => Vec::new(),
            Action::Join(key, id, mode, record) => {
                if self.rows.iter().all(|row| row.id != id) {
                    self.sequence += 1;
                    let (key, sequence, record) = (key.clone(), self.sequence, record.into());
                    self.rows.push(Row {
                        key,
                        id,
                        session,
                        sequence,
                        mode,
                        record,
                        is_granted: false,
                    });
                }
                self.grant(&key);
                self.find(|row| row.key == key)
            }
            Action::Read(key) => self.find(|row| row.key == key),
            Action::Update(id, record) => {
                if let Some(row) = self.rows.iter_mut().find(|row| row.id == id) {
                    row.record = record.into();
                    let key = row.key.clone();
                    self.note_change(&key);
                }
                self.find(|row| row.id == id)
            }
            Action::Remove(id, record) => self.remove(|row| {
                row.id == id && record.as_ref().is_none_or(|record| *record == row.record)
            }),
            Action::Revoke(id, old, new) => self.revoke(&id, &old, new),
            Action::Renew => {
                *renewed = Instant::now();
                self.find(|row| row.session == session)
            }
            Action::List(prefix) => self.find(|row| row.key.starts_with(&prefix)),
            Action::Close => self.end(session),
        };
        Reply::Rows(rows, self.sequence)
    }

    fn find(&self, matches: impl Fn(&Row) -> bool) -> Vec<Row> {
        self.rows.iter().filter(|row| matches(row)).cloned().collect()
    }

    fn remove(&mut self, matches: impl Fn(&Row) -> bool) -> Vec<Row> {
        let removed: Vec<Row> = self.rows.extract_if(.., |row| matches(row)).collect();
        for row in &removed {
            self.grant(&row.key);
            self.note_change(&row.key);
        }
        removed
    }

    /// Applies the grant rule to a queue.
    fn grant(&mut self, key: &str) {
        let (mut ahead, mut has_changed) = (Vec::new(), false);
        for row in self.rows.iter_mut().filter(|row| row.key == key) {
            let mode = label::parse_mode(&row.mode);
            if !row.is_granted && rule::blockers(&ahead, mode).is_none() {
                (row.is_granted, has_changed) = (true, true);
            }
            ahead.push(mode);
        }
        if has_changed {
            self.note_change(key);
        }
    }

    fn note_change(&mut self, key: &str) {
        self.sequence += 1;
        self.versions.insert(key.to_owned(), self.sequence);
        self.changed.notify_waiters();
    }

    fn revoke(&mut self, id: &str, old: &[u8], new: String) -> Vec<Row> {
        let Some(row) = self.rows.iter_mut().find(|row| row.id == id && row.record == old) else {
            return Vec::new();
        };
        // It ends when the holder's session would have, without further renewals.
        let session = fastrand::u64(..);
        self.sessions.insert(session, self.sessions[&row.session]);
        (row.id, row.session, row.record) = (format!("{id}-revoked"), session, new.into());
        vec![row.clone()]
    }

    fn end(&mut self, session: u64) -> Vec<Row> {
        self.sessions.remove(&session);
        self.remove(|row| row.session == session)
    }

    fn expire(&mut self) {
        for (session, (ttl, renewed)) in self.sessions.clone() {
            if renewed.elapsed() > ttl {
                self.end(session);
            }
        }
    }
}
