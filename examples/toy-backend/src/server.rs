//! A lock server of the simplest kind, which stands in for the real one that a driver would have.
//!
//! It is not for real use: a restart forgets every entry, while holders still trust their guards.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant, UNIX_EPOCH},
};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::{Notify, mpsc},
    time::interval,
};

use crate::protocol::{Action, Call, Refusal, Reply, Row, is_blocked, line};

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
    let (reader, mut writer) = client.into_split();
    let (replies, mut unsent) = mpsc::unbounded_channel::<String>();
    tokio::spawn(async move {
        while let Some(reply) = unsent.recv().await {
            let _ = writer.write_all(reply.as_bytes()).await;
        }
    });
    let mut lines = BufReader::new(reader).lines();
    while let Ok(Some(text)) = lines.next_line().await {
        // A connection that is cut may end in the middle of a line.
        let Ok((tag, call)) = serde_json::from_str::<(u64, Call)>(&text) else { return };
        if let Action::Wait { key, id } = call.action {
            let (state, replies) = (state.clone(), replies.clone());
            tokio::spawn(async move {
                wait(&state, &key, &id).await;
                let _ = replies.send(line(tag, Reply::Ok(Vec::new())));
            });
        } else {
            let _ = replies.send(line(tag, state.lock().unwrap().run(call)));
        }
    }
}

async fn wait(state: &Mutex<State>, key: &str, id: &str) {
    let removed = state.lock().unwrap().removed.clone();
    loop {
        // Made before the look, so that it hears of a removal just after it.
        let next_removal = removed.notified();
        let queue = state.lock().unwrap().find(|row| row.key == key);
        if is_blocked(&queue, id) != Some(true) {
            return;
        }
        next_removal.await;
    }
}

#[derive(Default)]
struct State {
    secret: String,
    /// Each session's TTL, and when it was last renewed.
    sessions: HashMap<u64, (Duration, Instant)>,
    /// In the order of their sequences.
    rows: Vec<Row>,
    sequence: u64,
    removed: Arc<Notify>,
}

impl State {
    fn run(&mut self, Call { session, action }: Call) -> Reply {
        if let Action::Open { ttl, secret } = &action {
            if *secret != self.secret {
                return Err(Refusal::WrongSecret);
            }
            self.sessions.insert(session, (*ttl, Instant::now()));
        }
        let (_, renewed) = self.sessions.get_mut(&session).ok_or(Refusal::NoSuchSession)?;
        Ok(match action {
            Action::Open { .. } | Action::Wait { .. } => Vec::new(),
            Action::Join { key, id, mode, record } => {
                if self.rows.iter().all(|row| row.id != id) {
                    self.sequence += 1;
                    let sequence = self.sequence;
                    self.rows.push(Row { key: key.clone(), id, session, sequence, mode, record });
                }
                self.find(|row| row.key == key)
            }
            Action::Read { key } => self.find(|row| row.key == key),
            Action::Amend { id, record } => {
                if let Some(row) = self.rows.iter_mut().find(|row| row.id == id) {
                    row.record = record;
                }
                self.find(|row| row.id == id)
            }
            Action::Remove { id, record } => self.remove(|row| {
                row.id == id && record.as_ref().is_none_or(|record| *record == row.record)
            }),
            Action::Revoke { id, old, new } => self.revoke(&id, &old, new),
            Action::Renew => {
                *renewed = Instant::now();
                self.find(|row| row.session == session)
            }
            Action::List { prefix } => self.find(|row| row.key.starts_with(&prefix)),
            Action::Close => self.end(session),
        })
    }

    fn find(&self, matches: impl Fn(&Row) -> bool) -> Vec<Row> {
        self.rows.iter().filter(|row| matches(row)).cloned().collect()
    }

    fn remove(&mut self, matches: impl Fn(&Row) -> bool) -> Vec<Row> {
        self.removed.notify_waiters();
        self.rows.extract_if(.., |row| matches(row)).collect()
    }

    fn revoke(&mut self, id: &str, old: &str, new: String) -> Vec<Row> {
        let Some(row) = self.rows.iter_mut().find(|row| row.id == id && row.record == old) else {
            return Vec::new();
        };
        // It ends when the holder's session would have, without further renewals.
        let session = fastrand::u64(..);
        self.sessions.insert(session, self.sessions[&row.session]);
        (row.id, row.session, row.record) = (format!("{id}-revoked"), session, new);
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
