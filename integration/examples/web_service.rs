//! An axum service that starts before its lock server, and bills each account one request at a time.
//!
//! `cargo run -p lock-integration --example web_service [-- URL]` prints where it listens.

use std::{error::Error, time::Duration};

use axum::{
    Router,
    extract::{Path, State},
    http::StatusCode,
    routing::{get, post},
};
use lock_any::{Client, Config, DistributedLockExt, ErrorKind, Health, Result};
use tokio::net::TcpListener;

fn routes(locks: Client) -> Router {
    Router::new()
        .route("/ready", get(ready))
        .route("/accounts/{id}/bill", post(bill))
        .with_state(locks)
}

async fn ready(State(locks): State<Client>) -> StatusCode {
    match locks.health() {
        Health::Connected => StatusCode::OK,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    }
}

/// If the caller hangs up, axum drops this future, and that releases the lock.
async fn bill(State(locks): State<Client>, Path(id): Path<u64>) -> (StatusCode, String) {
    match bill_once(&locks, id).await {
        Ok(receipt) => (StatusCode::OK, receipt),
        Err(error) if error.kind() == ErrorKind::Busy => {
            (StatusCode::CONFLICT, format!("{error}\n"))
        }
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")),
    }
}

async fn bill_once(locks: &Client, id: u64) -> Result<String> {
    let guard = locks.lock_timeout(&format!("account/{id}"), Duration::from_secs(1)).await?;
    let work = async { format!("billed account {id} with token {}\n", guard.token()) };
    guard.while_held(work).await
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let config: Config = std::env::args().nth(1).unwrap_or("memory://".into()).parse()?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    println!("curl -X POST http://{}/accounts/7/bill", listener.local_addr()?);
    Ok(axum::serve(listener, routes(config.connect_lazy()?)).await?)
}

#[tokio::test(start_paused = true)]
async fn service_locks_each_account_and_is_ready_only_while_connected() {
    use lock_any::LockAdmin;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let locks = "memory://".parse::<Config>().unwrap().connect_lazy().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, routes(locks.clone())).into_future());
    let status = async |request: &str| {
        let (mut stream, mut reply) =
            (tokio::net::TcpStream::connect(address).await.unwrap(), String::new());
        stream.write_all(format!("{request} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
        stream.read_to_string(&mut reply).await.unwrap();
        reply.split(' ').nth(1).unwrap().to_owned()
    };
    let _busy = locks.lock("account/7").await.unwrap();
    assert_eq!(status("GET /ready").await, "200");
    assert_eq!(status("POST /accounts/7/bill").await, "409");
    assert_eq!(status("POST /accounts/8/bill").await, "200");
    locks.close().await.unwrap();
    assert_eq!(status("GET /ready").await, "503");
}
