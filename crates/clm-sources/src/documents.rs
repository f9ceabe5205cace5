//! The documents beside a state file, in an SQLite database.

use std::path::Path;
use std::time::Duration;

use clm_engine::ports::Document;
use rusqlite::{Connection, OpenFlags, Result};

/// A command that only reads the state may have the database locked for a moment.
const BUSY_TIMEOUT: Duration = Duration::from_secs(30);
const TABLE: &str = "CREATE TABLE IF NOT EXISTS documents (name TEXT PRIMARY KEY, json BLOB NOT NULL)";

pub fn load(path: &Path) -> Result<Vec<Document>> {
    // Undoing a write that a crash has cut short needs the right to write, where there is one.
    let database = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    database.busy_timeout(BUSY_TIMEOUT)?;
    if !database.table_exists(None, "documents")? {
        return Ok(Vec::new());
    }
    let mut query = database.prepare("SELECT name, CAST(json AS BLOB) FROM documents")?;
    query.query_map([], |row| Ok(Document { name: row.get(0)?, bytes: row.get(1)? }))?.collect()
}

/// The database is opened for each save, so that one which has been deleted is made again.
pub fn save(path: &Path, documents: &[Document]) -> Result<()> {
    let mut database = Connection::open(path)?;
    database.busy_timeout(BUSY_TIMEOUT)?;
    let transaction = database.transaction()?;
    transaction.execute(TABLE, [])?;
    let upsert = "INSERT INTO documents VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET json = excluded.json";
    for Document { name, bytes } in documents {
        transaction.execute(upsert, (name, bytes))?;
    }
    transaction.commit()
}
